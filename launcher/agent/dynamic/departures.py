"""Fits the views of a world, and of those that it has spawned, for the judge of departures. No I/O.

A spawned world may end long before its parents, or they before it. That is a departure only for a call that
is known to reach beyond the caller's own world.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from dlaunch.launcher.failure.views import RankView, Wait
from dlaunch.launcher.rank_names import is_spawned, origin

POOL_WORKER = "mpi4py.futures.server"


def of_role(ranks: Sequence[RankView], role: str) -> list[RankView]:
    """With those that it has spawned. Without any, a wait beyond its world is for another role."""
    own = [rank for rank in ranks if origin(rank) == role]
    if any(map(is_spawned, own)) or all(rank.has_left for rank in ranks if origin(rank) != role):
        return own
    return [replace(rank, wait=None) if rank.wait and rank.wait.is_remote else rank for rank in own]


def to_judge(ranks: Sequence[RankView]) -> list[RankView]:
    members = defaultdict(list)
    for rank in ranks:
        members[rank.offset].append(rank.rank)
    if len(members) < 2:
        return list(ranks)
    ranks = _with_abandoned_pools(ranks)
    staying = {rank.offset for rank in ranks if not rank.has_left}
    reaches_beyond = any(rank.wait and rank.wait.is_remote for rank in ranks)
    return [_within(rank, members[rank.offset]) for rank in ranks if reaches_beyond or rank.offset in staying]


def _with_abandoned_pools(ranks: Sequence[RankView]) -> Sequence[RankView]:
    """A pool's workers poll for tasks, so no wait is seen. They miss their parents once all have left."""
    parents = [rank for rank in ranks if rank.program != POOL_WORKER]
    if not all(rank.has_left for rank in parents):
        return ranks
    wait = Wait("MPIPoolExecutor", math.inf, math.inf, [rank.rank for rank in parents], is_remote=True)
    return [
        replace(rank, wait=wait) if rank.state in ("running", "waiting") and not rank.has_left else rank
        for rank in ranks
    ]


def _within(rank: RankView, world: list[int]) -> RankView:
    """For a call that needs all, "all ranks" are those of its own world."""
    if rank.wait and rank.wait.needs_all and rank.wait.peers is None:
        return replace(rank, wait=replace(rank.wait, peers=world))
    return rank
