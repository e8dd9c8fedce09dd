"""Gives each of torch's groups an engine of its own.

They stay out of the registry of `dlaunch.init()`, whose communicators all close with its world.
"""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from collections import Counter

from dlaunch.collectives.bootstrap.interface import Meeting
from dlaunch.collectives.bootstrap.unified import UnifiedBootstrap
from dlaunch.collectives.engines.engine import Engine
from dlaunch.collectives.engines.solo import SoloEngine
from dlaunch.collectives.environment import JobEnvironment
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.external.seat import find_seat
from dlaunch.collectives.membership import Membership
from dlaunch.collectives.progress import inside
from dlaunch.store import Store

_KEYS = "torch-groups"
_ID_BYTES = 16

# torch's own names for groups start again after destroy_process_group.
_generations: Counter[tuple[int, ...]] = Counter()


def form(ranks: tuple[int, ...], rank: int, size: int, timeout: float) -> Engine:
    """Called by the members alone. `rank` and `size` are of torch's world."""
    _check_place(rank, size)
    if len(ranks) == 1:
        return SoloEngine()
    if len(ranks) < size and "mpi4py.MPI" not in sys.modules:
        raise UsageError(
            "the first dlaunch group starts MPI, which takes all ranks; call new_group(backend='dlaunch') "
            "on all of them first, or use gloo for this group"
        )
    name = hashlib.sha256(repr((ranks, _generations[ranks])).encode()).hexdigest()[:32]
    _generations[ranks] += 1
    with inside("init_process_group" if len(ranks) == size else "new_group"):
        membership = Membership(timeout)
        meeting = Meeting(name, ranks, timeout)
        group_id = UnifiedBootstrap(_keys(), rank).share(
            meeting, os.urandom(_ID_BYTES) if rank == ranks[0] else None
        )
        return membership.share_memory(membership.start_mpi().subgroup(ranks, group_id), group_id)


@functools.cache
def _keys() -> Store:
    return Membership(0).open_store(_KEYS)  # the job is joined by now, so this waits for nobody


def _check_place(rank: int, size: int) -> None:
    place = find_seat() or JobEnvironment.current()
    ours = (place.rank, place.size) if place else (0, 1)
    if (rank, size) == ours:
        return
    if place:
        remedy = f"its launcher made it rank {ours[0]} of {ours[1]}. Leave rank and world_size out"
    else:
        remedy = "no launcher started it. Start the script with dlaunch or torchrun"
    raise UsageError(f"torch takes this process for rank {rank} of {size}, but {remedy}, or use gloo")
