"""`--dry-run`: each rank's command, device and variables. Nothing is started, contacted or written.

The variables come from the code that a real job uses. It runs for two rendezvous that differ in all that
is still open, and a value on which they disagree is marked.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from dlaunch.collectives.environment import PREFIX
from dlaunch.launcher import formatting, launch, schedulers
from dlaunch.launcher.cli import redact
from dlaunch.launcher.config import configure, rank_env
from dlaunch.launcher.config.former_launcher import with_local_rank
from dlaunch.launcher.config.job import SHARED_JOB_ID, JobConfig
from dlaunch.launcher.config.redaction import MASK, names_secret
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.remote import ssh
from dlaunch.launcher.rendezvous.messages import Assignment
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
        nodes = [_Node(host, nproc) for host, nproc in resolved.nproc_by_host.items()]
        request = replace(request, nnodes=request.nnodes or (len(nodes), len(nodes)))
        request = schedulers.with_task_ids(request)
    elif resolved.lists_hosts:
        request = resolved
        hosts, nnodes = ssh.plan(request)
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
    for index, node in enumerate(nodes):
        yield ""
        env = configure.parse_env(request.env_by_host.get(node.host, ())) | config.env
        yield from _describe_node(replace(config, env=env), nodes, index, request.device, named)


def _configure(request: LaunchRequest, *, elsewhere: bool) -> JobConfig:
    if not os.path.lexists(default_token_file()):  # a real job would make it
        os.environ["DLAUNCH_TOKEN"] = os.environ.get("DLAUNCH_TOKEN", "").strip() or "unused"
    request = replace(request, log_dir=None, state_dir=None, state_every=None)
    if elsewhere:  # this machine's devices are beside the point, and the first node will serve the store
        request = replace(request, device="cpu", store=request.store or "tcp://localhost:1")
    return configure.configure(request)


def _describe_node(
    config: JobConfig, nodes: list[_Node], index: int, device: str, named: bool
) -> Iterator[str]:
    node = nodes[index]
    device = config.device if node.is_here else device
    guesses = [_guess(config, nodes, index, device, named, second=second) for second in (False, True)]
    ranks = [_agreed(*pair) for pair in zip(*guesses, strict=False)]
    shared = {name: value for name, value in ranks[0].items() if all(rank[name] == value for rank in ranks)}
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
        program = with_local_rank(config.program, config.local_rank_flag, local_rank)
        words = [program.python, *program.words] if program.is_python else program.words
        command = shlex.join(map(redact.masked, words))
        where = {"cpu": "cpu", "auto": f"device {_LATER}"}.get(device, f"{device}:{local_rank}")
        yield f"  rank {env['RANK']} on {where}: {command}"
        yield from _listing(
            {name: value for name, value in env.items() if len(ranks) < 2 or name not in shared}
        )
    if len(ranks) > 1:
        yield "  each of them:"
        yield from _listing(shared)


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
    assignment = Assignment(0, "", 0, node_rank, first_rank, layout, address, address, [1 + other] * 2)
    facts = rank_env.AttemptFacts("", "", "", [1 + other] * nproc, str(other), {})
    common = rank_env.node_environment(config, "", os.environ)
    common = {name: value for name, value in common.items() if name in config.env or value != os.getenv(name)}
    if second and not node.is_here and "OMP_NUM_THREADS" not in config.env and "OMP_NUM_THREADS" in common:
        common["OMP_NUM_THREADS"] = _LATER
    if config.error_files:
        common["TORCHELASTIC_ERROR_FILE"] = _LATER
    return [
        common
        | rank_env.pmi_variables(assignment, local_rank, nproc)
        | rank_env.rank_environment(config, assignment, facts, local_rank)
        for local_rank in range(nproc)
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
