"""The cores and NUMA nodes that this process may use, as Linux describes them."""

from __future__ import annotations

import glob
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import field

from dlaunch.collectives.environment import read_kernel_file
from dlaunch.launcher import cgroups, formatting
from dlaunch.launcher.child.system import affinity
from dlaunch.launcher.frozen import dataclass

UNKNOWN = -1  # the kernel's NUMA node for a device whose firmware names none
_SYSTEM = "/sys/devices/system"

Core = tuple[int, ...]  # its hardware threads, which Linux calls CPUs


@dataclass(frozen=True)
class NumaNode:
    cores: tuple[Core, ...] = ()  # that we may use
    has_cpus: bool = True  # even if we may use none
    has_memory: bool = True  # that we may use
    distances: Mapping[int, int] = field(default_factory=dict)  # to each node


@dataclass(frozen=True)
class Topology:
    nodes: Mapping[int, NumaNode]
    quota: float | None = None  # in CPUs

    @property
    def cores(self) -> list[Core]:
        return [core for node in self.nodes.values() for core in node.cores]


def read(allowed: Collection[int]) -> Topology:
    """Of these CPUs. The kernel keeps a process's affinity within its cgroup's cpuset."""
    numbers = sorted(int(path.rpartition("node")[2]) for path in glob.glob(f"{_SYSTEM}/node/node[0-9]*"))
    memory = parse_list(read_kernel_file(f"{_SYSTEM}/node", "has_memory")) or set(numbers)
    if in_cpuset := re.search(r"Mems_allowed_list:\s*(\S+)", read_kernel_file("/proc/self", "status")):
        memory &= parse_list(in_cpuset[1])
    nodes, unplaced = {}, set(allowed)
    for number in numbers:
        folder = f"{_SYSTEM}/node/node{number}"
        cpus = parse_list(read_kernel_file(folder, "cpulist"))
        distances = dict(zip(numbers, map(int, read_kernel_file(folder, "distance").split()), strict=False))
        nodes[number] = NumaNode(_cores(cpus & unplaced), bool(cpus), number in memory, distances)
        unplaced -= cpus
    if unplaced:  # a kernel without NUMA, or a sandbox that hides it
        nodes = {0: NumaNode(_cores(set(allowed)), has_memory=False)}
    return Topology(nodes, cgroups.cpu_quota())


def _cores(cpus: set[int]) -> tuple[Core, ...]:
    cores, left = [], set(cpus)
    for cpu in sorted(cpus):
        if cpu in left:
            siblings = parse_list(read_kernel_file(f"{_SYSTEM}/cpu/cpu{cpu}/topology/thread_siblings_list"))
            cores.append(tuple(sorted(siblings & left | {cpu})))
            left.difference_update(cores[-1])
    return tuple(cores)


def own_cpus() -> frozenset[int]:
    return frozenset(affinity.cpus_of(0))


def numa_node_of(pci_address: str) -> int:
    text = read_kernel_file(f"/sys/bus/pci/devices/{pci_address}", "numa_node") if pci_address else ""
    return int(text) if text.isdecimal() else UNKNOWN


def parse_list(text: str) -> set[int]:
    """Such as `0-3,8`."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {number for first, last in runs for number in range(int(first), int(last or first) + 1)}


def describe_cpus(cpus: Iterable[int]) -> str:
    """With the list as taskset takes it."""
    own = set(cpus)
    return f"CPU{'s' * (len(own) > 1)} {formatting.ranges(own, len(own)).replace(' ', '')}"
