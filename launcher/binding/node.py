"""What a node needs to bind its ranks, in any attempt."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from dlaunch.launcher.binding import plan, topology
from dlaunch.launcher.binding.plan import Near, Plan
from dlaunch.launcher.binding.topology import Topology
from dlaunch.launcher.child.system import affinity
from dlaunch.launcher.frozen import dataclass


@dataclass(frozen=True)
class NodeBinding:
    mode: str  # "numa" or "cores"
    near: Mapping[str, Sequence[Near]]  # by role and local rank
    # The ranks of the launch's other nodes on this machine, which all make the same plan.
    before: Sequence[Near] = ()
    after: Sequence[Near] = ()
    cores_per_rank: int = 0
    only_cpus: Sequence[int] = ()
    sets_threads: bool = False  # OMP_NUM_THREADS is not the user's
    is_crowded: bool = False  # some ranks have to take turns

    def plan(self, sizes: Mapping[str, int]) -> Plan:
        """For so many ranks of each role, in that order. The cpuset may have changed since the last."""
        machine, warnings = self._machine()
        # Which roles the other nodes run is not known here, so each keeps room for all.
        room = {role: len(near) for role, near in self.near.items()} if self.before or self.after else sizes
        own = [node for role, size in room.items() for node in self.near[role][:size]]
        made = plan.make(machine, self.mode, [*self.before, *own, *self.after], self.cores_per_rank)
        first = dict(zip(room, itertools.accumulate(room.values(), initial=len(self.before)), strict=False))
        ranks = [made.ranks[first[role] + index] for role, size in sizes.items() for index in range(size)]
        return Plan(ranks, made.cpus_each, [*warnings, *made.warnings])

    def _machine(self) -> tuple[Topology, list[str]]:
        allowed, warnings = topology.own_cpus(), []
        if outside := set(self.only_cpus) - allowed:
            cpus, usable = topology.describe_cpus(outside), topology.describe_cpus(allowed)
            warnings.append(f"no rank is bound to the listed {cpus}: this job may use only {usable}")
        machine = topology.read(allowed.intersection(self.only_cpus) or allowed)
        try:
            if affinity.may_prefer_memory():
                return machine, warnings
        except OSError as error:
            warnings += _refusal(machine, error)
        nodes = {number: replace(node, has_memory=False) for number, node in machine.nodes.items()}
        return replace(machine, nodes=nodes), warnings


def _refusal(machine: Topology, error: OSError) -> Iterator[str]:
    if len(machine.nodes) > 1:  # else all memory is near
        yield (
            f"only the ranks' CPUs are bound, since a memory policy is refused here ({error.strerror}). "
            "The kernel still takes memory near the CPU that first uses it. In Docker, add --cap-add SYS_NICE"
        )
