"""The process's one registry of communicators, keyed by world ranks and ring."""

from __future__ import annotations

import hashlib
import os
import weakref
from collections import Counter
from typing import TYPE_CHECKING

from dlaunch.collectives import device_engines
from dlaunch.collectives.communicator import Communicator
from dlaunch.collectives.engines.engine import Engine
from dlaunch.collectives.engines.solo import SoloEngine
from dlaunch.collectives.membership import Membership
from dlaunch.collectives.progress import inside

if TYPE_CHECKING:
    from dlaunch.collectives.engines.mpi import MPIEngine

Ranks = tuple[int, ...]
Ring = int | str  # the user's ring id, or the name of a split

_ID_BYTES = 16

# How often each group has formed, so that one made again after close() does not meet its old id.
_generations: Counter[tuple[Ranks, Ring]] = Counter()


class Registry:
    def __init__(self, membership: Membership) -> None:
        self.membership = membership
        self._open: weakref.WeakValueDictionary[tuple[Ranks, Ring], Communicator] = (
            weakref.WeakValueDictionary()
        )
        # A group can be asked for again, so it is kept. A split cannot, and MPI has only about 2,000
        # communicators to give, so the engine of one that the user has dropped is closed.
        self._kept: set[Communicator] = set()
        self._engines: dict[Engine, weakref.ref[Communicator]] = {}
        self._mpi: MPIEngine | None = None
        self.world = self.create(tuple(range(membership.size)), 0)

    def cached(self, ranks: Ranks, ring: Ring) -> Communicator | None:
        return self._open.get((ranks, ring))

    def create(self, ranks: Ranks, ring: Ring) -> Communicator:
        """Form a group with its other members."""
        self._close_dropped()
        key = ranks, ring
        name = hashlib.sha256(repr((key, _generations[key])).encode()).hexdigest()[:32]
        engine = SoloEngine() if len(ranks) == 1 else self._connect(ranks, name)
        communicator = self._open[key] = Communicator(self, engine, ranks, name)
        self._engines[engine] = weakref.ref(communicator)
        if isinstance(ring, int):
            _generations[key] += 1
            self._kept.add(communicator)
        return communicator

    def release(self, communicator: Communicator) -> None:
        for key, other in list(self._open.items()):
            if other is communicator:
                del self._open[key]
            elif communicator is self.world:
                other.close()
        self._kept.discard(communicator)
        del self._engines[communicator._host]
        with inside("close"):
            communicator._devices.close()
            communicator._host.close()
            if communicator is self.world:
                device_engines.close_all()
                self._close_dropped()
                self.membership.close()

    def disown(self, reason: str) -> None:
        """Make every communicator refuse its calls, without touching the libraries."""
        for communicator in self._open.values():
            communicator._unusable = reason

    def _close_dropped(self) -> None:
        for engine in [engine for engine, owner in self._engines.items() if owner() is None]:
            del self._engines[engine]
            engine.close()

    def _connect(self, ranks: Ranks, name: str) -> Engine:
        # The id comes first: waiting for it has a deadline and names the absent, unlike MPI's own start.
        group_id = self.membership.share_id(f"mpi/{name}", ranks, lambda: os.urandom(_ID_BYTES))
        engine = (self._mpi or self.membership.start_mpi()).subgroup(ranks, group_id)
        self._mpi = self._mpi or engine
        return self.membership.share_memory(engine, group_id)
