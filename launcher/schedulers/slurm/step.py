"""Plans the step that starts an agent on each node of a Slurm job, or of each of its components."""

from __future__ import annotations

import shutil

from dlaunch.collectives.environment import PREFIX
from dlaunch.launcher import codec
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.schedulers.slurm.allocation import UNIVERSE_SIZE, Allocation
from dlaunch.launcher.schedulers.slurm.gpus import of_tasks, step_environment
from dlaunch.launcher.schedulers.slurm.refusals import corrected, srun_words
from dlaunch.launcher.schedulers.slurm.srun import ROLES, SrunStep
from dlaunch.store.address import StoreAddress

# Carries the allocation's tasks per node to the agents, since their own step has one task on each.
RANKS_PER_NODE = PREFIX + "SLURM_RANKS_PER_NODE"  # with this prefix, no rank inherits it

_SETTINGS = (
    *("--whole", "--cpu-bind=none"),  # an agent's ranks share all that the job has on the node
    "--overlap",  # an interactive shell may be a step that holds it all
    *("--kill-on-bad-exit=0", "--wait=0"),  # the agents end each other, and agree on the exit status
    "--disable-status",  # the first Ctrl-C reaches the agents
    *("--export=ALL", "--mpi=none"),
)
_MEMORY = ("SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU", "SLURM_MEM_PER_NODE")


def plan_step(request: LaunchRequest, allocation: Allocation, nodes: int, *, by_tasks: bool) -> SrunStep:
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
    env = step_environment()
    if allocation.components:  # these are the first one's, and would bind the others too
        env = {name: value for name, value in env.items() if name not in _MEMORY}
    if request.roles:
        env[ROLES] = codec.dumps(request.roles).decode()
    if by_tasks:
        env[RANKS_PER_NODE] = ",".join(map(str, tasks))
    if request.universe_size:
        env[UNIVERSE_SIZE] = str(request.universe_size)
    counts = tasks if by_tasks else [request.nproc] * nodes
    nproc_by_host = dict(zip(allocation.hosts, counts, strict=False))
    sends_token = nodes > 1 and _uses_default_token(request)
    return SrunStep(tuple(words), env, nproc_by_host, sends_token, request.verbose)


def _resources(request: LaunchRequest, part: Allocation, tasks: list[int], *, by_tasks: bool) -> list[str]:
    """srun's options for an agent on each of the first nodes of a job or component, with those tasks."""
    granted = part.tasks[: len(tasks)]  # mpiexec's flags may place other numbers of ranks
    gpus = of_tasks(min(granted), part.variables)
    if gpus and min(granted) < min(max(granted), max(tasks) if by_tasks else request.nproc or 0):
        raise RequestError(
            "with --gpus-per-task and uneven tasks per node, one step cannot name each node's number of "
            "GPUs. Ask Slurm for --ntasks-per-node or --gpus-per-node, or run:"
            + corrected(request, nproc=min(granted))
        )
    return [*srun_words(len(tasks))[1:], *gpus]


def _no_srun(
    request: LaunchRequest, allocation: Allocation, words: list[str], nproc: int | None
) -> RequestError:
    problem = "dlaunch needs srun to reach this Slurm job's nodes, and it is not on PATH."
    if allocation.components:
        return RequestError(f"{problem} Add its folder")
    changes = {"nproc": nproc} if nproc else {}
    return RequestError(f"{problem} Where it is, run:" + corrected(request, words, **changes))


def _uses_default_token(request: LaunchRequest) -> bool:
    if request.no_auth or request.token_file:
        return False
    return not request.store or StoreAddress.parse(request.store).scheme == "tcp"
