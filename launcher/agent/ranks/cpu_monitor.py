"""Warns, once in a job, of ranks that outnumber their CPUs by far, or have pinned themselves together.

No event tells that a process has changed its affinity. So we look after pauses that double, 17 times in a
day, and a Python rank reports its own as it ends.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Collection, Mapping, Sequence

from dlaunch.collectives.environment import read_kernel_file
from dlaunch.launcher import cgroups
from dlaunch.launcher.agent.ranks.rank import Rank
from dlaunch.launcher.agent.world import World
from dlaunch.launcher.child.system import affinity
from dlaunch.launcher.events import Notice

_FAR = 4  # ranks for each usable CPU
# hwloc and NCCL pin a process for a moment as they start, so a mask counts if it is still there after this.
_SETTLING = 0.5
_WRAPPERS = 3  # levels of a program's children, among which the real one is looked for

Masks = dict[int, frozenset[int]]  # by rank


class CpuMonitor:
    def __init__(self, env: Mapping[str, str], publish: Callable[[Notice], None]) -> None:
        """`env` is what all ranks share."""
        self._env, self._publish = env, publish
        self._has_counted = self._has_warned = False

    def _count(self, worlds: Sequence[World]) -> None:
        own, config = sum(len(world.numbers) for world in worlds), worlds[0].config
        ranks = own + sum(own if config.spec else size or own for side in config.neighbours for size in side)
        if self._has_counted or ranks < _FAR:
            return
        usable = cgroups.usable_cpus()
        # A small machine is often overfilled on purpose. CPUs that are withheld are mostly an oversight.
        if ranks > _FAR * usable or (ranks == _FAR * usable and usable < (os.cpu_count() or 1)):
            from dlaunch.launcher.binding import crowding

            self._has_counted = True
            self._publish(Notice(crowding.outnumbered(ranks, usable)))

    async def watch(self, worlds: Sequence[World], ranks: Mapping[int, Rank]) -> None:
        """From the start of an attempt."""
        self._count(worlds)
        pause = _SETTLING
        while not self._has_warned:
            await asyncio.sleep(pause)
            if len(first := _pinned(ranks.values())) > 1:
                await asyncio.sleep(_SETTLING)
                self._judge(ranks, dict(first.items() & _pinned(ranks.values()).items()))
            pause *= 2

    def hear_end(self, ranks: Mapping[int, Rank], ended: Rank) -> None:
        """For a job that is over before we look."""
        if not self._has_warned and _pinned([ended]):
            self._judge(ranks, _pinned([rank for rank in ranks.values() if rank.last_cpus]))

    def _judge(self, ranks: Mapping[int, Rank], pinned: Masks) -> None:
        if len(pinned) < 2 or self._has_warned:
            return
        from dlaunch.launcher.binding import crowding, topology

        config = (rank := ranks[min(pinned)]).world.config_of(rank.number)
        env = {**self._env, **config.role_env}
        variables, threads = crowding.pinning_variables(env), env.get("OMP_NUM_THREADS", "").partition(",")[0]
        cpus = crowding.shared_cpus(
            list(pinned.values()),
            len(ranks) - len(pinned),  # they may have been about to take the others
            topology.read(topology.own_cpus()).cores,
            int(threads) if variables and threads.isdecimal() else 1,  # a script may take a whole NUMA node
        )
        if cpus:
            self._has_warned = True
            self._publish(Notice(crowding.pinned_together(cpus, variables, config.bind)))


def _pinned(ranks: Collection[Rank]) -> Masks:
    """Of those whose CPUs are no longer those that they started with."""
    ours, pinned = affinity.cpus_of(0), {}
    for rank in ranks:
        given = list(rank.binding.cpus) if rank.binding else ours
        masks = [rank.last_cpus] if rank.last_cpus else map(affinity.cpus_of, _processes(rank))
        if mask := next((mask for mask in masks if mask and mask != given), None):
            pinned[rank.number] = frozenset(mask)
    return pinned


def _processes(rank: Rank) -> list[int]:
    """A Python rank's children are its workers. A program may be a shell around the one that matters."""
    found = level = [rank.pid] if rank.is_running else []
    for _ in range(0 if rank.monitor else _WRAPPERS):
        children = (read_kernel_file(f"/proc/{pid}/task/{pid}", "children") for pid in level)
        level = [int(child) for text in children for child in text.split()]
        found = found + level
    return found
