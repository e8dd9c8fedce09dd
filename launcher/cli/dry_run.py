"""`--dry-run`: each rank's command, device and variables. Nothing is started, contacted or written.

The variables come from the code that a real job uses. It runs for two rendezvous that differ in all that
is still open, and a value on which they disagree is marked.
"""

from __future__ import annotations

import itertools
import os
import shlex
import sys
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace

from dlaunch.collectives.environment import PREFIX
from dlaunch.launcher import formatting, launch, schedulers
from dlaunch.launcher.agent.pmix.namespace import Namespace
from dlaunch.launcher.agent.pmix.variables import rank_variables
from dlaunch.launcher.cli import redact
from dlaunch.launcher.config import configure, devices, rank_env
from dlaunch.launcher.config.former_launcher import with_local_rank
from dlaunch.launcher.config.hostfile import LOCALHOST
from dlaunch.launcher.config.job import SHARED_JOB_ID, JobConfig
from dlaunch.launcher.config.program import Program
from dlaunch.launcher.config.redaction import MASK, names_secret
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.config.role import RoleAddresses
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.remote import ssh
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.launcher.rendezvous.roles import place
from dlaunch.store.token import default_token_file

_LATER = "<later>"
_WIDTH = 110


@dataclass(frozen=True)
class _Node:
    host: str
    nproc: int | None  # None: one for each of that host's accelerators
    is_here: bool = False


def describe(request: LaunchRequest) -> str:
    lines = [f"Dry run. {_LATER} is decided when the job starts: at the rendezvous, or on that host."]
    lines += _describe(request)
    return "\n".join(lines)


def _describe(request: LaunchRequest) -> Iterator[str]:
    nodes: list[_Node] = []
    resolved = schedulers.resolve(request)
    if isinstance(resolved, schedulers.SrunStep):
        yield f"Each node's dlaunch is started by: {shlex.join(resolved.words)}"
        yield from _describe_requests(resolved.env)
        nodes = [_Node(host, nproc) for host, nproc in resolved.nproc_by_host.items()]
        request = replace(request, nnodes=request.nnodes or (len(nodes), len(nodes)))
        request = schedulers.with_task_ids(request)
    elif resolved.lists_hosts:
        request = resolved
        hosts, nnodes = ssh.plan(request)
        if request.sync:
            yield from _describe_sync(request)
        if request.remote_shell:
            yield f"Other hosts are reached by: {shlex.join(request.remote_shell)}"
        if request.nproc_is_slots:
            yield "A host with accelerators, but fewer than these ranks, runs a rank for each instead."
        nodes = [_Node(host.name, host.slots or request.nproc) for host in hosts]
        request = replace(request, nnodes=nnodes)
    else:
        request = resolved
    config = _configure(launch.enter_folder(request), elsewhere=bool(nodes))
    named = bool(request.job_id) or (not nodes and config.job_id == SHARED_JOB_ID)
    if request.store:
        yield f"The nodes meet at {redact.masked(request.store)}."
    if not nodes and config.rendezvous.max_nodes > 1:
        yield "Only this node is shown. Its numbers hold if the others run as many ranks."
    nodes = nodes or [_Node(os.uname().nodename, config.nproc, is_here=True)]
    yield from config.hints
    if request.bind != "none" and not nodes[0].is_here:
        yield f"Each host binds its ranks by its own cores and devices (--bind {request.bind})."
    if config.roles:
        yield from _describe_roles(config, nodes, request, named)
        return
    ends = itertools.accumulate(each.count for each in config.programs)
    for appnum, (each, end) in enumerate(zip(config.programs, ends, strict=True)):
        ranks = formatting.ranks(range(end - each.count, end))
        preload = f", preloading {', '.join(each.preload.packages)}" if each.preload.modules else ""
        yield f"Program {appnum}, for {ranks}{preload}: {_command(each.program)}"
    for index, node in enumerate(nodes):
        yield ""
        env = configure.parse_env(request.env_by_host.get(node.host, ())) | config.env
        own = replace(config, env=env)
        if not node.is_here:
            own = replace(own, device_notice=_foreseen_notice(request, node, env))
        bindings = yield from _plan_binding(config, {"": config.nproc})
        yield from _describe_node(own, nodes, index, request.device, named, bindings)


def _describe_requests(env: Mapping[str, str]) -> Iterator[str]:
    """srun reads Slurm's variables as options, so they are a part of its line."""
    changes = [f"no {name}" for name in sorted(os.environ) if name not in env]
    changes += [f"{name}={env[name]}" for name in env if name.startswith("SLURM_") and name not in os.environ]
    if changes:
        yield f"That srun gets {', '.join(changes)}."


def _foreseen_notice(request: LaunchRequest, node: _Node, env: Mapping[str, str]) -> str:
    """Of the nodes that srun or ssh would start, only this machine's devices can be looked at."""
    here = (LOCALHOST, os.uname().nodename, os.environ.get("SLURMD_NODENAME"))
    if node.host not in here or request.device != "auto":
        return ""
    nproc = None if request.nproc_is_slots else node.nproc
    return devices.place(nproc, "auto", {**os.environ, **env}).notice


def _plan_binding(config: JobConfig, sizes: Mapping[str, int]) -> Generator[str, None, dict[str, list[str]]]:
    """Yields the warnings, and returns each rank's binding, by role."""
    if not config.binding:
        return {}
    plan = config.binding.plan(sizes)
    yield from (f"warning: {text}" for text in plan.warnings)
    ranks = map(str, plan.ranks)
    return {role: list(itertools.islice(ranks, size)) for role, size in sizes.items()}


def _describe_sync(request: LaunchRequest) -> Iterator[str]:
    from dlaunch.launcher.remote.sync import listing, source

    folder = source.Source(request)
    yield from folder.check_scripts(found := folder.list_files())
    yield f"Each host runs a snapshot of {listing.describe(found)} from {folder.folder.path}."


def _configure(request: LaunchRequest, *, elsewhere: bool) -> JobConfig:
    if not os.path.lexists(default_token_file()):  # a real job would make it
        os.environ["DLAUNCH_TOKEN"] = os.environ.get("DLAUNCH_TOKEN", "").strip() or "unused"
    request = replace(request, log_dir=None, state_dir=None, state_every=None)
    if not elsewhere:
        return configure.configure(request)
    # This machine's devices and interpreters are beside the point, and the first node will serve the store.
    python, store = request.python, request.store or "tcp://localhost:1"
    roles = tuple(
        replace(role, device="cpu", python=role.python and sys.executable) for role in request.roles
    )
    request = replace(
        request, bind="none", omp_threads=request.omp_threads if request.bind == "none" else None
    )
    config = configure.configure(
        replace(request, device="cpu", store=store, python=python and sys.executable, roles=roles)
    )
    return replace(config, program=replace(config.program, python=python)) if python else config


def _describe_roles(
    config: JobConfig, nodes: list[_Node], request: LaunchRequest, named: bool
) -> Iterator[str]:
    rendezvous, is_here = config.rendezvous, nodes[0].is_here
    count = rendezvous.max_nodes if is_here else min(len(nodes), rendezvous.max_nodes)
    hosts = [f"node {index}" if is_here and count > 1 else nodes[index].host for index in range(count)]
    placement = place(rendezvous.roles, count)
    yield f"\nPlacement{f', with {count} nodes' * rendezvous.elastic}:"
    ranks = [list(itertools.pairwise(itertools.accumulate(sizes, initial=0))) for sizes in placement]
    for host, own in zip(hosts, zip(*ranks, strict=True), strict=True):
        parts = [(role.role, range(*ends)) for role, ends in zip(config.roles, own, strict=True)]
        yield f"  {host}: {', '.join(f'{name} {formatting.ranks(run)}' for name, run in parts if run)}"
    here = {
        role.role: sizes[config.node_rank or 0] for role, sizes in zip(config.roles, placement, strict=True)
    }
    bindings = (yield from _plan_binding(config, here)) if config.node_rank is not None or count == 1 else {}
    for role, sizes in zip(config.roles, placement, strict=True):
        spec = next(spec for spec in request.roles if spec.name == role.role)
        traits = [("a service", spec.service), ("the others wait for its ports", spec.wait_for_port)]
        traits += [("its ranks restart alone", spec.restart == "rank")]
        yield f"\nRole {spec.name}{''.join(f'; {text}' for text, holds in traits if holds)}."
        places = [index for index, size in enumerate(sizes) if size]
        if is_here and config.node_rank not in (None, *places):
            yield "It runs on other nodes."
            continue
        own_nodes = [replace(nodes[0 if is_here else index], nproc=sizes[index]) for index in places]
        node_rank = None if config.node_rank is None else places.index(config.node_rank)
        among = rendezvous
        if len(places) < count:
            among = replace(rendezvous, min_nodes=len(places), max_nodes=len(places))
        role = replace(config.of_role(spec.name), node_rank=node_rank, rendezvous=among)
        if not is_here and role.program.is_python and (python := spec.python or request.python):
            role = replace(role, program=replace(role.program, python=python))
        shown = own_nodes[node_rank or 0 :][:1] if is_here else own_nodes
        for index in range(len(shown)):
            yield from _describe_node(role, shown, index, spec.device or request.device, named, bindings)


def _describe_node(
    config: JobConfig,
    nodes: list[_Node],
    index: int,
    device: str,
    named: bool,
    bindings: Mapping[str, list[str]],
) -> Iterator[str]:
    node = nodes[index]
    device = config.device if node.is_here else device
    guesses = [_guess(config, nodes, index, device, named, second=second) for second in (False, True)]
    ranks = [_agreed(*pair) for pair in zip(*guesses, strict=False)]
    shared = {
        name: value for name, value in ranks[0].items() if all(rank.get(name) == value for rank in ranks)
    }
    size = (
        formatting.count(node.nproc, "rank")
        if node.nproc
        else "a rank for each accelerator, else 1; the first is"
    )
    spare = " (a spare)" if index >= config.rendezvous.max_nodes else ""
    preload = f", preloading {', '.join(config.preload.packages)}" if config.preload.modules else ""
    yield f"{node.host}{spare}: {size}{preload if node.is_here else ''}"
    if config.device_notice:
        yield f"  {config.device_notice}"
    for local_rank, env in enumerate(ranks):
        command = _LATER
        if env["RANK"] != _LATER or not config.programs:
            program = config.of_rank(int(env["RANK"]) if config.programs else 0).program
            command = _command(with_local_rank(program, config.local_rank_flag, local_rank))
        where = {"cpu": "cpu", "auto": f"device {_LATER}"}.get(device, f"{device}:{local_rank}")
        yield f"  {config.role_name and config.role_name + ' '}rank {env['RANK']} on {where}: {command}"
        if config.binding:
            yield f"    bound to {bindings[config.role_name][local_rank] if bindings else _LATER}"
        yield from _listing(
            {name: value for name, value in env.items() if len(ranks) < 2 or name not in shared}
        )
    if len(ranks) > 1:
        yield "  each of them:"
        yield from _listing(shared)


def _command(program: Program) -> str:
    words = [program.python, *program.words] if program.is_python else program.words
    return shlex.join(map(redact.masked, words)) + (program.cwd and f" (in {program.cwd})")


def _guess(
    config: JobConfig, nodes: list[_Node], index: int, device: str, named: bool, *, second: bool
) -> list[dict[str, str]]:
    """The variables of each rank of one node, after the first or the second of the two rendezvous."""
    node, rendezvous, other = nodes[index], config.rendezvous, int(second)
    count = rendezvous.max_nodes if second else rendezvous.min_nodes
    sizes = [each.nproc or 1 + other for each in nodes]
    nproc = sizes[index]
    node_rank = config.node_rank if node.is_here else index
    if node_rank is None or node_rank >= rendezvous.max_nodes or rendezvous.elastic:
        node_rank = other * (count - 1)
    sizes = (sizes * count)[:count]
    if device == "auto":
        device = "gpu" if second else "cpu"
    library = (
        config.device_library if node.is_here else {"gpu": "nccl", "xpu": "bkcl" * other}.get(device, "")
    )
    job_id = config.job_id if named else str(other)
    config = replace(config, nproc=nproc, device=device, device_library=library, job_id=job_id)
    address = "127.0.0.1" if node.is_here and not config.store.url else f"192.0.2.{other}"
    layout, first_rank = [[1, size] for size in sizes], sum(sizes[:node_rank])
    assignment = Assignment(
        0, str(other), 0, node_rank, first_rank, layout, address, address, [1 + other] * 2
    )
    roles = {
        role.name: RoleAddresses(sum(each), str(other), str(other))
        for role, each in zip(rendezvous.roles, place(rendezvous.roles, count), strict=True)
    }
    facts = rank_env.AttemptFacts("", "", "", [1 + other] * nproc, str(other), {}, roles)
    common = rank_env.node_environment(config, "", os.environ)
    common = {name: value for name, value in common.items() if name in config.env or value != os.getenv(name)}
    if second and not node.is_here and "OMP_NUM_THREADS" not in config.env and "OMP_NUM_THREADS" in common:
        common["OMP_NUM_THREADS"] = _LATER
    if config.error_files:
        common["TORCHELASTIC_ERROR_FILE"] = _LATER
    pmix = rank_variables(Namespace(config, assignment, ""), other, {**os.environ, **common})
    if not node.is_here:  # they depend on its name, cores and devices
        pmix = {rank: dict.fromkeys(env, _LATER) for rank, env in pmix.items()}
    return [
        common
        | pmix[first_rank + local_rank]
        | rank_env.pmi_variables(assignment, local_rank, nproc)
        | (own.role_env if config.programs else {})
        | rank_env.rank_environment(own, assignment, facts, local_rank)
        for local_rank, own in enumerate(map(config.of_rank, range(first_rank, first_rank + nproc)))
    ]


def _agreed(first: dict[str, str], second: dict[str, str]) -> dict[str, str]:
    """dlaunch's internal variables are left out: they hold the store's secret."""
    names = sorted(name for name in first | second if not name.startswith(PREFIX))
    return {name: first[name] if first.get(name) == second.get(name) else _LATER for name in names}


def _listing(env: Mapping[str, str]) -> Iterator[str]:
    line = ""
    for name, value in env.items():
        shown = MASK if names_secret(name) else value if value == _LATER else shlex.quote(value)
        word = f"{name}={redact.masked(shown)}"
        if line and len(line) + len(word) >= _WIDTH:
            yield line
            line = ""
        line = f"{line or '   '} {word}"
    if line:
        yield line
