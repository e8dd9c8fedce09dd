"""Under Slurm, the allocation fills in the options that the user left out, and overrules none."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from dlaunch.collectives import slurm
from dlaunch.collectives.environment import PREFIX
from dlaunch.launcher import codec, formatting
from dlaunch.launcher.config import SUBCOMMANDS, program
from dlaunch.launcher.config.rank_env import is_inside_a_job
from dlaunch.launcher.config.redaction import masked
from dlaunch.launcher.config.request import LaunchRequest, PortChoice
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.schedulers import slurm_allocation, slurm_gpus
from dlaunch.launcher.schedulers.slurm_allocation import Allocation, number
from dlaunch.launcher.schedulers.srun import OWN_STEP, ROLES, SrunStep, with_task_ids
from dlaunch.store.address import StoreAddress

# Carries the allocation's tasks per node to the agents, since their own step has one task on each.
_RANKS_PER_NODE = PREFIX + "SLURM_RANKS_PER_NODE"  # with this prefix, no rank inherits it

_SETTINGS = (
    *("--whole", "--cpu-bind=none"),  # an agent's ranks share all that the job has on the node
    "--overlap",  # an interactive shell may be a step that holds it all
    *("--kill-on-bad-exit=0", "--wait=0"),  # the agents end each other, and agree on the exit status
    "--disable-status",  # the first Ctrl-C reaches the agents
    *("--export=ALL", "--mpi=none"),
)
_MEMORY = ("SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU", "SLURM_MEM_PER_NODE")


def resolve(request: LaunchRequest) -> LaunchRequest | SrunStep:
    if is_inside_a_job() or not os.environ["SLURM_JOB_ID"]:
        return request
    slurm_gpus.restore_requests()
    allocation = slurm_allocation.read_allocation()
    if allocation is None:
        return request
    resolved = _place(with_task_ids(request), allocation)
    if isinstance(resolved, LaunchRequest) and resolved.was_once_per_node and not number("SLURM_NODEID", 0):
        _warn_of_task_ids(resolved)
    if allocation.step is not None and OWN_STEP not in os.environ:
        slurm.warn_of_step_in_part()
    return resolved


def _place(request: LaunchRequest, allocation: Allocation) -> LaunchRequest | SrunStep:
    placed_by_hand = request.nnodes and request.store and request.node_rank is not None
    is_part = request.max_nodes > len(allocation.hosts)  # as when a loop starts a step on each node
    if placed_by_hand and (allocation.step is None or request.job_id or is_part):
        return request
    if allocation.step is None:
        return _outside_step(request, allocation)
    if request.standalone and sum(allocation.tasks) > 1:
        return request
    return _as_task(request, allocation, allocation.step)


def _warn_of_task_ids(request: LaunchRequest) -> None:
    """A script that knows LOCAL_RANK was written for such a launcher too."""
    if request.nproc == 1 and (request.max_nodes > 1 or number("SLURM_NTASKS", 1) == 1):
        return
    with contextlib.suppress(RequestError, OSError):  # the job's own checks report these
        found = program.resolve(
            request.command, module=request.module, no_python=request.no_python, python=request.python
        )
        for path in found.sources():
            with open(path, "rb") as file:
                text = file.read()
            if (read := re.search(rb"SLURM_(PROCID|LOCALID)", text)) and b"LOCAL_RANK" not in text:
                print(
                    f"dlaunch: warning: {path} reads {read[0].decode()}, which beside another launcher's "
                    "flags is the same in all ranks of a node. Read RANK and LOCAL_RANK, or use only "
                    "dlaunch's own options, such as --nproc, which give each rank its own",
                    file=sys.stderr,
                )


def _outside_step(request: LaunchRequest, allocation: Allocation) -> LaunchRequest | SrunStep:
    """In a batch script, or a shell from salloc or `srun --pty`."""
    allocated = len(allocation.hosts)
    fewest, most = request.nnodes or (allocated, allocated)
    if fewest > allocated and not _spans_allocations(request):
        raise _wrong_node_count(request, "job", allocated)
    nodes = allocated if fewest < most else min(most, allocated)
    if nodes > 1 and request.node_rank is not None:
        raise RequestError(
            f"--node-rank would be the same on all {nodes} nodes of this Slurm job. Run:"
            + _corrected(request, node_rank=None)
        )
    _refuse_shared_nodes(allocation.hosts[:nodes])
    here = os.environ.get("SLURMD_NODENAME")
    stays_here = nodes == 1 and here in allocation.hosts
    tasks = [allocation.tasks[allocation.hosts.index(str(here))]] if stays_here else allocation.tasks[:nodes]
    # Other launchers pay no heed to the tasks, so their lines run as they did.
    is_bound = allocation.has_several_tasks_per_node and _names_nproc(request)
    if is_bound and (request.nproc or 0) * nodes > sum(tasks):
        raise RequestError(
            f"--nproc {request.nproc} on {formatting.count(nodes, 'node')} is more than the "
            f"{formatting.count(sum(tasks), 'task')} that this Slurm job has there. "
            "Ask Slurm for more, or run:" + _corrected(request, nproc=None)
        )
    is_counted = request.nproc or request.rank_per_cpu or _names_nproc(request, "--nproc.*")
    by_tasks = allocation.has_several_tasks_per_node and not is_counted
    if request.nproc_by_node:
        tasks, by_tasks = list(request.nproc_by_node), True
    if unused := slurm.unused_components([str(here)] if stays_here else allocation.hosts[:nodes]):
        print(
            f"dlaunch: warning: {formatting.count(nodes, 'node')} of {allocated} leaves out {unused}. "
            f"To use all, give --nnodes {allocated}",
            file=sys.stderr,
        )
    if not stays_here:
        return _plan_step(request, allocation, nodes, by_tasks=by_tasks)
    job_id = request.job_id or _job_id(request, os.urandom(3).hex())
    return replace(request, nproc=tasks[0] if by_tasks else request.nproc, job_id=job_id)


def _as_task(request: LaunchRequest, allocation: Allocation, step: int) -> LaunchRequest:
    nodes, index = len(allocation.hosts), number("SLURM_NODEID", 0)
    if index >= nodes:
        raise RequestError(f"SLURM_NODEID={index} does not fit the step's nodes, {allocation.nodelist}")
    _refuse_shared_nodes(allocation.hosts)
    if not request.nnodes:
        _refuse_first_component(request, allocation)
    if allocation.has_several_tasks_per_node:
        raise _several_tasks(request, allocation)
    if _RANKS_PER_NODE in os.environ:
        request = replace(request, nproc=slurm_allocation.counts(_RANKS_PER_NODE, nodes, os.environ)[index])
    elif len(request.nproc_by_node) == nodes:
        request = replace(request, nproc=request.nproc_by_node[index])
    fewest, most = request.nnodes or (nodes, nodes)
    request = replace(request, nnodes=(fewest, most))
    if most > nodes and (_spans_allocations(request) or request.busy_port_hint):  # as torchrun would wait
        return request
    if fewest > nodes or fewest == most != nodes:
        raise _wrong_node_count(request, "step", nodes)
    if not _spans_allocations(request):
        request = replace(request, started_nodes=nodes)
    if request.node_rank in (None, index) and nodes <= most:  # beyond MAX, any node may be the spare
        is_in_order = slurm.position(allocation.hosts, index) == index
        hosts = tuple(allocation.hosts) if is_in_order else ()
        request = replace(request, node_rank=index, expected_hosts=hosts)
    request = replace(request, job_id=request.job_id or _job_id(request, str(step) if step else ""))
    return _with_store(request, allocation.hosts, step) if most > 1 and not request.store else request


def _refuse_shared_nodes(hosts: Sequence[str]) -> None:
    if shared := [host for host, count in Counter(hosts).items() if count > 1]:
        raise RequestError(
            f"components of this heterogeneous Slurm job share {', '.join(shared)}, but dlaunch runs once "
            "on each node. Ask Slurm for --exclusive in each component"
        )


def _refuse_first_component(request: LaunchRequest, allocation: Allocation) -> None:
    """That is all that a bare srun uses. No variable tells it from `srun --het-group=0`."""
    parts, nodes = slurm.components(), len(allocation.hosts)
    if len(parts) > 1 and set(allocation.hosts) <= set(slurm.expand(parts[0]["SLURM_JOB_NODELIST"])):
        raise RequestError(
            f"srun has started dlaunch on component 0 alone, of this heterogeneous Slurm job's {len(parts)}. "
            f"If that is meant, add --nnodes {nodes}. To use all, leave srun out:" + _corrected(request)
        )


def _with_store(request: LaunchRequest, hosts: Sequence[str], step: int) -> LaunchRequest:
    """On the first node."""
    job, requeues = number("SLURM_JOB_ID", 0), number("SLURM_RESTART_COUNT", 0)
    ports = slurm.store_ports(job, step, requeues)
    return replace(
        request,
        store=f"tcp://{hosts[0]}:{ports[0]}",
        store_ports=PortChoice(ports, f"{job}.{step}.{requeues}/{request.job_id}"),
        serves_store="never" if slurm.position(hosts, number("SLURM_NODEID", 0)) else "always",
    )


def _plan_step(request: LaunchRequest, allocation: Allocation, nodes: int, *, by_tasks: bool) -> SrunStep:
    """On the allocation's first `nodes` nodes. With `by_tasks`, each runs a rank for each of its tasks."""
    tasks, words, first = list(request.nproc_by_node or allocation.tasks)[:nodes], ["srun"], 0
    for group, part in enumerate(allocation.components or [allocation]):
        if not (own := tasks[first : first + len(part.hosts)]):
            break
        first += len(own)
        if allocation.components:
            words += [*[":"][:group], f"--het-group={group}"]
        words += _resources(request, part, own, by_tasks=by_tasks)
        if not shutil.which("srun"):
            raise _no_srun(request, allocation, words, -(-sum(tasks) // nodes) if by_tasks else None)
        nodelist = part.nodelist if len(own) == len(part.hosts) else ",".join(part.hosts[: len(own)])
        words += [f"--nodelist={nodelist}", *_SETTINGS]
        words.append("--input=none" if group else "--input=0")  # each component has a task 0
    env = slurm_gpus.step_environment()
    if allocation.components:  # these are the first one's, and would bind the others too
        env = {name: value for name, value in env.items() if name not in _MEMORY}
    if request.roles:
        env[ROLES] = codec.dumps(request.roles).decode()
    if by_tasks:
        env[_RANKS_PER_NODE] = ",".join(map(str, tasks))
    if request.universe_size:
        env[slurm_allocation.UNIVERSE_SIZE] = str(request.universe_size)
    counts = tasks if by_tasks else [request.nproc] * nodes
    nproc_by_host = dict(zip(allocation.hosts, counts, strict=False))
    sends_token = nodes > 1 and _uses_default_token(request)
    return SrunStep(tuple(words), env, nproc_by_host, sends_token, request.verbose)


def _resources(request: LaunchRequest, part: Allocation, tasks: list[int], *, by_tasks: bool) -> list[str]:
    """srun's options for an agent on each of the first nodes of a job or component, with those tasks."""
    granted = part.tasks[: len(tasks)]  # mpiexec's flags may place other numbers of ranks
    gpus = slurm_gpus.of_tasks(min(granted), part.variables)
    if gpus and min(granted) < min(max(granted), max(tasks) if by_tasks else request.nproc or 0):
        raise RequestError(
            "with --gpus-per-task and uneven tasks per node, Slurm cannot give each agent all of its node's "
            "GPUs. Ask Slurm for --ntasks-per-node or --gpus-per-node, or run:"
            + _corrected(request, nproc=min(granted))
        )
    return [*_srun_words(len(tasks))[1:], *gpus]


def _no_srun(
    request: LaunchRequest, allocation: Allocation, words: list[str], nproc: int | None
) -> RequestError:
    problem = "dlaunch needs srun to reach this Slurm job's nodes, and it is not on PATH."
    if allocation.components:
        return RequestError(f"{problem} Add its folder")
    changes = {"nproc": nproc} if nproc else {}
    return RequestError(f"{problem} Where it is, run:" + _corrected(request, words, **changes))


def _uses_default_token(request: LaunchRequest) -> bool:
    if request.no_auth or request.token_file:
        return False
    return not request.store or StoreAddress.parse(request.store).scheme == "tcp"


def _srun_words(nodes: int) -> list[str]:
    return ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]


def _spans_allocations(request: LaunchRequest) -> bool:
    """With a store and a name of its own, a job can have nodes that this allocation knows nothing of."""
    return bool(request.store and request.job_id)


def _job_id(request: LaunchRequest, part: str) -> str:
    """Launches within one Slurm job need telling apart only on a store that they could share."""
    job = number("SLURM_JOB_ID", 0)
    return f"{job}.{part}" if request.store and part else str(job)


def _wrong_node_count(request: LaunchRequest, what: str, nodes: int) -> RequestError:
    fewest, most = request.nnodes or (nodes, nodes)
    asked = f"{fewest}:{most}" if fewest < most else str(most)
    srun = _srun_words(nodes) if what == "step" and not slurm.components() else ()
    return RequestError(
        f"--nnodes {asked} contradicts this Slurm {what}, which has {formatting.count(nodes, 'node')}. "
        f"Ask Slurm for --nodes={fewest}, or run:"
        + _corrected(request, srun, nnodes=_nnodes_for(request, nodes))
    )


def _several_tasks(request: LaunchRequest, allocation: Allocation) -> RequestError:
    """Slurm has split the node's CPUs and GPUs between the tasks, so none of them can stand for the node."""
    nodes, tasks = len(allocation.hosts), sum(allocation.tasks)
    problem = (
        f"srun started {tasks} tasks on {formatting.count(nodes, 'node')}, but dlaunch runs once on each "
        "node and starts the ranks itself."
    )
    if slurm.components():  # no one count of tasks or CPUs fits them all
        return RequestError(
            f"{problem} Ask for this heterogeneous job with sbatch or salloc, and in it run, without srun:"
            + _corrected(request)
        )
    srun = [*_srun_words(nodes), *slurm_gpus.of_tasks(min(allocation.tasks), os.environ)]
    if cpus := slurm.parse_counts(os.environ.get("SLURM_JOB_CPUS_PER_NODE", "")):
        srun.append(f"--cpus-per-task={min(cpus)}")
    nproc = request.nproc or -(-tasks // nodes)
    return RequestError(
        f"{problem} In a batch script, leave srun out. Or run this, with any other options that srun needs:"
        + _corrected(request, srun, nproc=nproc, nnodes=_nnodes_for(request, nodes))
    )


def _nnodes_for(request: LaunchRequest, nodes: int) -> int | None:
    """In a corrected line. Without the option, torchrun's line would mean one node."""
    return nodes if request.was_once_per_node else None


def _corrected(request: LaunchRequest, srun: Sequence[str] = (), **changes: int | None) -> str:
    """The mended command line, on a line of its own. `nproc=4` sets --nproc, and `nproc=None` drops it."""
    options, command = _split(request)
    srun = srun and slurm_gpus.as_typed(srun)
    subcommand = [options.pop(0)] if options and options[0] in SUBCOMMANDS else []
    unset = []
    for key, value in changes.items():
        name, variable = "--" + key.replace("_", "-"), "DLAUNCH_" + key.upper()
        options = _without(options, name)
        if value is not None:
            options = [name, str(value), *options]
        elif variable in os.environ:
            unset += ["-u", variable]
    env = ["env", *unset] if unset else []
    # A --store with a password has been taken out of our words.
    has_login = masked(store := os.environ.get("DLAUNCH_STORE", "")) != store
    note = "\n    # with the store's URL in DLAUNCH_STORE" if has_login else ""
    return f"{note}\n    " + shlex.join([*env, *srun, "dlaunch", *subcommand, *options, *command])


def _names_nproc(request: LaunchRequest, spelling: str = "--nproc") -> bool:
    """The value of `--nproc auto` is that of no --nproc at all."""
    options, _ = _split(request)
    is_typed = any(re.fullmatch(spelling, word.partition("=")[0]) for word in options)
    return is_typed or bool(os.environ.get("DLAUNCH_NPROC"))


def _split(request: LaunchRequest) -> tuple[list[str], list[str]]:
    words, command = sys.argv[1:], list(request.command)
    if command and words[-len(command) :] == command:
        return words[: -len(command)], command
    return words, []


def _without(options: list[str], name: str) -> list[str]:
    kept, words = [], iter(options)
    for word in words:
        if word.replace("_", "-") == name:
            next(words, None)
        elif not word.replace("_", "-").startswith(name + "="):
            kept.append(word)
    return kept
