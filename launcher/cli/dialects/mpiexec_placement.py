"""How many ranks mpiexec's flags give each host."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from dlaunch.launcher import formatting, schedulers
from dlaunch.launcher.cli.dialects.translation import ForeignArg, ForeignArgs, Translation
from dlaunch.launcher.config.hostfile import LOCALHOST, Host, format_hosts, listed_hosts, parse_hosts
from dlaunch.launcher.config.rank_env import is_inside_a_job
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.frozen import dataclass

if TYPE_CHECKING:
    from dlaunch.launcher.schedulers.slurm.allocation import Allocation


@dataclass(frozen=True)
class Distribution:
    """What the flags ask for, whatever the hosts are."""

    total: ForeignArg | None = None
    per_node: ForeignArg | None = None
    by_node: bool = False  # a rank to each host in turn, instead of filling one after the other
    oversubscribe: bool = False  # Open MPI shares out evenly what the slots cannot hold
    wraps: bool = False  # MPICH needs no flag for that, and fills the slots again


def name_hosts(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    named, file = flags.get("host"), flags.get("hostfile")
    if named and not file and os.sep in named.value:  # DeepSpeed's -H
        named, file = None, named
    if file:
        request = translation.set(request, "hostfile", file, file.value)
        request = request if "hosts" in translation.typed else replace(request, hosts=None)
    if not named:
        if file and request.hosts is None and (listed := listed_hosts(request)) != _one_localhost(listed):
            return replace(request, hosts=format_hosts(_one_localhost(listed)), hostfile=None)
        return request
    hosts = _named_hosts(named)
    if file or "hostfile" in translation.typed:  # Open MPI picks from the file
        slots = {host.name: host.slots for host in _one_localhost(listed_hosts(replace(request, hosts=None)))}
        if strangers := [host.name for host in hosts if host.name not in slots]:
            named.reject(f"hosts that {request.hostfile} lists, unlike {formatting.some(strangers)}")
        hosts = [replace(host, slots=host.slots or slots[host.name]) for host in hosts]
    return replace(translation.set(request, "hosts", named, format_hosts(hosts)), hostfile=None)


def hosts_of_programs(
    programs: Sequence[ForeignArgs], wanted: Distribution, translation: Translation
) -> ForeignArg:
    """One list of hosts, with the ranks of each, for programs that each name their own."""
    placed = []
    for flags in programs:
        if not (named := flags.get("host")):
            raise click.UsageError(
                "only some of the programs name their hosts; give each its -host, or only the first, for all"
            )
        hosts = _named_hosts(named)
        own = replace(wanted, total=flags["n"])
        counts = _count([host.slots for host in hosts], own, flags["n"], translation)
        placed += [replace(host, slots=count) for host, count in zip(hosts, counts, strict=True) if count]
    merged = [
        Host(name, sum(host.slots or 0 for host in same), user)
        for (name, user), same in itertools.groupby(placed, lambda host: (host.name, host.user))
    ]
    names = [host.name.lower() for host in merged]
    if apart := next((name for name in names if names.count(name) > 1), None):
        raise click.UsageError(
            f"the ranks on {apart} would not be consecutive, and dlaunch numbers them host by host; "
            "put that host's programs next to each other"
        )
    return ForeignArg(programs[0]["host"].source, format_hosts(merged))


def universe_size(request: LaunchRequest, given: ForeignArg) -> int | None:
    """Before the ranks are placed, since SYSTEM counts the slots that they leave free too."""
    if given.value.upper() == "INFINITE":
        return None
    if given.value.upper() != "SYSTEM":
        return given.number(1) if given.value.isdecimal() else given.reject("a number, SYSTEM or INFINITE")
    if request.lists_hosts:
        return sum(host.slots or 1 for host in listed_hosts(request))
    if os.environ.get("SLURM_JOB_ID") and not is_inside_a_job():
        from dlaunch.launcher.schedulers.slurm.allocation import UNIVERSE_SIZE, number, read_allocation

        if allocation := read_allocation():
            return number(UNIVERSE_SIZE, sum(allocation.tasks))
    elif schedulers.in_batch_job():
        from dlaunch.launcher.schedulers.batch import allocation_for

        if batch := allocation_for(request):
            return sum(host.slots or 1 for host in batch.hosts)
    return request.max_nodes


def _named_hosts(named: ForeignArg) -> list[Host]:
    return _one_localhost(parse_hosts(",".join(given.value for given in named.every_use), named.source))


def _one_localhost(hosts: list[Host]) -> list[Host]:
    """Our own options make a node of each mention, whose ranks would all take the first device."""
    local = [host for host in hosts if host.name.lower() == LOCALHOST]
    if len(local) < 2:
        return hosts
    others = [host for host in hosts if host not in local]
    others.insert(hosts.index(local[0]), replace(local[0], slots=sum(host.slots or 1 for host in local)))
    return others


def place(request: LaunchRequest, wanted: Distribution, translation: Translation) -> LaunchRequest:
    given = wanted.total or wanted.per_node
    if given is None:
        return request
    fewest, most = request.nnodes or (0, 0)
    if wanted.total and fewest < most:
        raise click.UsageError(f"{given} fixes the job's size, but --nnodes lets it vary; use --nproc N")
    if request.lists_hosts:
        return _on_hosts(request, listed_hosts(request), wanted, given, translation)
    if not wanted.total:
        return translation.set(request, "nproc", given, given.number(1))
    if os.environ.get("SLURM_JOB_ID") and not is_inside_a_job():
        from dlaunch.launcher.schedulers.slurm.allocation import read_allocation

        if allocation := read_allocation():
            tasks = allocation.tasks if allocation.has_several_tasks_per_node else []
            request = _under_slurm(request, most or len(allocation.hosts), tasks, wanted, given, translation)
            nodes = request.max_nodes if request.nnodes else len(allocation.hosts)
            return replace(request, unused_hosts=_left_out(allocation, nodes))
    elif schedulers.in_batch_job():
        from dlaunch.launcher.schedulers.batch import allocation_for

        if batch := allocation_for(request):
            wanted = replace(wanted, wraps=True)
            request = _on_hosts(request, batch.hosts, wanted, given, translation)
            stays_here = len(listed_hosts(request)) == 1
            return replace(request, hosts=None, nnodes=(1, 1)) if stays_here else request
    return _on_equal_nodes(request, most or 1, wanted, given, translation)


def _on_hosts(
    request: LaunchRequest,
    hosts: list[Host],
    wanted: Distribution,
    given: ForeignArg,
    translation: Translation,
) -> LaunchRequest:
    nodes = request.max_nodes if request.nnodes else len(hosts)
    hosts, spares = hosts[:nodes], hosts[nodes:]
    counts = _count([host.slots for host in hosts], wanted, given, translation)
    used = [replace(host, slots=count) for host, count in zip(hosts, counts, strict=True) if count]
    if request.nnodes and len(used) < len(hosts):
        raise click.UsageError(f"{given} leaves a node of --nnodes without a rank; leave --nnodes out")
    even = used[0].slots if len({host.slots for host in used}) == 1 else None
    unused = tuple(host.name for host, count in zip(hosts, counts, strict=True) if not count)
    request = replace(translation.set(request, "nproc", given, even), unused_hosts=unused)
    if [host.login for host in (*used, *spares)] == [LOCALHOST]:
        return replace(request, hosts=None, hostfile=None, nnodes=(1, 1))
    spares = [replace(host, slots=even or host.slots) for host in spares]
    return replace(request, hosts=format_hosts([*used, *spares]), hostfile=None)


def _under_slurm(
    request: LaunchRequest,
    nodes: int,
    tasks: Sequence[int],
    wanted: Distribution,
    given: ForeignArg,
    translation: Translation,
) -> LaunchRequest:
    fills_tasks = given.number(1) % nodes and len(tasks) >= nodes
    slots = tasks[:nodes] if fills_tasks else [None] * nodes
    counts = tuple(filter(None, _count(slots, replace(wanted, wraps=True), given, None)))
    if counts == (counts[0],) * nodes:
        return translation.set(request, "nproc", given, counts[0])
    request = translation.set(request, "nnodes", given, (len(counts), len(counts)))
    return replace(translation.set(request, "nproc", given, None), nproc_by_node=counts)


def _left_out(allocation: Allocation, nodes: int) -> tuple[str, ...]:
    """Of the Slurm job's hosts. A step of the user's own has chosen its hosts."""
    from dlaunch.collectives.slurm import expand
    from dlaunch.launcher.schedulers.slurm.srun import OWN_STEP

    hosts, here = allocation.hosts, os.environ.get("SLURMD_NODENAME")
    used = {here} if nodes == 1 and here in hosts else set(hosts[:nodes])
    if allocation.step is not None:
        hosts = (
            expand(os.getenv("SLURM_JOB_NODELIST") or allocation.nodelist) if OWN_STEP in os.environ else []
        )
    return tuple(host for host in hosts if host not in used)


def _on_equal_nodes(
    request: LaunchRequest, nodes: int, wanted: Distribution, given: ForeignArg, translation: Translation
) -> LaunchRequest:
    """The user starts each, and none knows what the others run."""
    counts = _count([None] * nodes, wanted, given, None)
    if len(set(counts)) > 1:
        raise click.UsageError(
            f"{given} cannot be shared evenly by {formatting.count(nodes, 'node')}; "
            "use --nproc N, the ranks on each node"
        )
    return translation.set(request, "nproc", given, counts[0])


def _count(
    slots: Sequence[int | None], wanted: Distribution, given: ForeignArg, translation: Translation | None
) -> list[int]:
    """The ranks of each host. With a `translation`, it says if mpiexec would number them differently."""
    if wanted.per_node:
        slots = [wanted.per_node.number(1)] * len(slots)
    room = [each or 1 for each in slots]
    total = wanted.total.number(1) if wanted.total else sum(room)
    extra, open_ended = total - sum(room), [each is None for each in slots]
    if extra <= 0:
        counts = _in_turn(total, room) if wanted.by_node else _fill(total, room)
    elif wanted.wraps and not wanted.oversubscribe:
        rounds, rest = divmod(total, sum(room))
        counts = [rounds * each + more for each, more in zip(room, _fill(rest, room), strict=True)]
    elif wanted.oversubscribe or any(open_ended):
        limits = [extra if wanted.oversubscribe or is_open else 0 for is_open in open_ended]
        counts = [each + more for each, more in zip(room, _in_turn(extra, limits), strict=True)]
    else:
        raise click.UsageError(
            f"{given} is more than the hosts' {formatting.count(sum(room), 'slot')}; "
            "list more, or add --oversubscribe"
        )
    alternates = wanted.by_node or (extra > 0 and wanted.wraps)
    if translation and alternates and total > sum(map(bool, counts)) > 1:
        translation.notes.append(
            "each host runs as many ranks as under mpiexec, but they are numbered host by host"
        )
    return counts


def _fill(total: int, room: Sequence[int]) -> list[int]:
    counts = []
    for each in room:
        counts.append(min(each, total))
        total -= counts[-1]
    return counts


def _in_turn(total: int, room: Sequence[int]) -> list[int]:
    """One to each host that has room, round after round. There is room for all."""
    counts = [0] * len(room)
    while total:
        waiting = [index for index, each in enumerate(room) if counts[index] < each][:total]
        rounds = min(total // len(waiting), *(room[index] - counts[index] for index in waiting))
        for index in waiting:
            counts[index] += rounds
        total -= rounds * len(waiting)
    return counts
