"""Shares a machine's cores out among ranks. No I/O.

Each rank first gets a NUMA node: its accelerator's, or else the one with the most room. Under `numa` it has
all of that node's cores, and under `cores` a part.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from dlaunch.launcher import formatting
from dlaunch.launcher.binding.topology import UNKNOWN, Core, Topology, describe_cpus
from dlaunch.launcher.frozen import dataclass

T = TypeVar("T")
Near = int | None  # the NUMA node of a rank's accelerator, or UNKNOWN; None without an accelerator
_Cores = dict[int, Sequence[Core]]  # by NUMA node, of those that have any
_TINY_SHARE = 0.25  # of a CPU


@dataclass(frozen=True)
class RankBinding:
    cpus: tuple[int, ...]
    memory_node: int | None = None  # None: the kernel takes the nearest to where the rank runs

    def __str__(self) -> str:
        memory = "" if self.memory_node is None else f" and the memory of NUMA node {self.memory_node}"
        return describe_cpus(self.cpus) + memory


@dataclass(frozen=True)
class Plan:
    ranks: Sequence[RankBinding]
    cpus_each: int  # that the worst placed rank can keep busy; 0 if ranks have to take turns
    warnings: Sequence[str] = ()


def make(topology: Topology, mode: str, near: Sequence[Near], cores_per_rank: int = 0) -> Plan:
    """`near` has an entry for each rank. Without `cores_per_rank`, `cores` shares out all that are near."""
    cores: _Cores = {number: node.cores for number, node in topology.nodes.items() if node.cores}
    warnings, count = list(_device_warnings(topology, near)), len(near)
    if mode == "cores" and count > len(topology.cores):
        threads: _Cores = {node: [(cpu,) for core in own for cpu in core] for node, own in cores.items()}
        if count <= sum(map(len, threads.values())):
            cores, outcome = threads, "they get hardware threads of their own instead"
        else:
            mode, outcome = "numa", "they share those of a NUMA node instead"
        usable = formatting.count(len(topology.cores), "usable core")
        warnings.append(f"{count} ranks cannot each have a core of their own, with {usable}; {outcome}")
    shares = _share_out(topology, cores, near, exclusive=mode == "cores")
    if mode == "cores" and cores_per_rank:
        if (fewest := min(map(len, shares))) < cores_per_rank:
            warnings.append(f"{cores_per_rank} cores for each rank do not fit; some get only {fewest}")
        shares = [share[:cores_per_rank] for share in shares]
    node_of = {core: node for node, own in cores.items() for core in own}
    ranks = [_binding(topology, share, {node_of[core] for core in share}) for share in shares]
    least = _least_share(ranks)
    if least <= _TINY_SHARE and count <= len(topology.cores):
        warnings.append(
            "this job may use few CPUs of its accelerators' NUMA node, where ranks now wait for their turn "
            "while other cores are free. Widen its CPU mask, or use --bind cores"
        )
    within_quota = math.floor(topology.quota / count) if topology.quota else math.inf
    return Plan(ranks, int(min(least, within_quota)), warnings)


def _share_out(
    topology: Topology, cores: _Cores, near: Sequence[Near], *, exclusive: bool
) -> list[Sequence[Core]]:
    everything = [core for own in cores.values() for core in own]
    if len(near) < len(cores) and not any(node in topology.nodes for node in near):
        # A node each would leave some idle.
        if exclusive:
            return _split(everything, len(near))
        if all(node is None for node in near):
            groups = _split(list(cores), len(near))
            return [[core for node in group for core in cores[node]] for group in groups]
    homes = _homes(topology, cores, near, exclusive=exclusive)
    if exclusive:
        parts = {node: iter(_split(cores[node], count)) for node, count in Counter(homes).items()}
        return [next(parts[home]) for home in homes]
    # A guess at where an accelerator is could hold its rank on the far side.
    is_placed = [node is None or node in topology.nodes for node in near]
    return [cores[home] if known else everything for home, known in zip(homes, is_placed, strict=True)]


def _homes(topology: Topology, cores: _Cores, near: Sequence[Near], *, exclusive: bool) -> list[int]:
    """Each rank's NUMA node. If `exclusive`, none gets more ranks than it has cores."""
    homes, load = dict[int, int](), Counter[int]()

    def take(wanted: Near) -> int:
        distances = (
            topology.nodes[wanted].distances if wanted is not None and wanted in topology.nodes else {}
        )
        choices = [node for node in cores if not exclusive or load[node] < len(cores[node])]
        best = min(choices, key=lambda node: (distances.get(node, 0), (load[node] + 1) / len(cores[node])))
        load[best] += 1
        return best

    # Those that fit beside their accelerator go first, so that no other takes their place.
    for rank, node in enumerate(near):
        if node is not None and node in cores and (not exclusive or load[node] < len(cores[node])):
            homes[rank] = node
            load[node] += 1
    for rank, node in enumerate(near):
        if rank not in homes and node in topology.nodes:
            homes[rank] = take(node)
    others = [rank for rank in range(len(near)) if rank not in homes]
    homes |= zip(others, sorted(take(None) for _ in others), strict=True)  # neighbours stay together
    return [homes[rank] for rank in range(len(near))]


def _split(items: Sequence[T], count: int) -> list[Sequence[T]]:
    """Evenly and in order. The first parts get what is left over."""
    size, extra = divmod(len(items), count)
    ends = [size * part + min(part, extra) for part in range(count + 1)]
    return [items[start:end] for start, end in itertools.pairwise(ends)]


def _binding(topology: Topology, cores: Iterable[Core], nodes: set[int]) -> RankBinding:
    node, *others = nodes
    cpus = tuple(sorted(cpu for core in cores for cpu in core))
    return RankBinding(cpus, node if topology.nodes[node].has_memory and not others else None)


def _least_share(ranks: Sequence[RankBinding]) -> float:
    """Each CPU counts equally for all ranks that may run on it."""
    masks, users = Counter(rank.cpus for rank in ranks), Counter[int]()
    for cpus, count in masks.items():
        users.update(dict.fromkeys(cpus, count))
    return min(round(sum(1 / users[cpu] for cpu in cpus), 6) for cpus in masks)


def _device_warnings(topology: Topology, near: Sequence[Near]) -> Iterator[str]:
    nodes = {node if node in topology.nodes else UNKNOWN for node in near if node is not None}
    if UNKNOWN in nodes and sum(bool(node.cores) for node in topology.nodes.values()) > 1:
        yield (
            "the system does not say which NUMA node an accelerator is on, so its rank may run far from it. "
            "See numa_node under /sys/bus/pci/devices, which the firmware or the hypervisor fills in"
        )
    for number in sorted(nodes - {UNKNOWN}):
        if topology.nodes[number].has_cpus and not topology.nodes[number].cores:
            yield (
                f"an accelerator is on NUMA node {number}, none of whose CPUs this job may use, so its rank "
                "gets the nearest others. Widen its CPU mask; in Slurm, add --gres-flags=enforce-binding"
            )
