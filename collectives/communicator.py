"""A group of ranks: its collectives, and the groups made from it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from dlaunch.collectives.arguments import integer, member
from dlaunch.collectives.calls import collective, complete_handles
from dlaunch.collectives.device import Device, selection
from dlaunch.collectives.device_engines import DeviceEngines
from dlaunch.collectives.engines.engine import Engine
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.operations import Operations, no_short_cut

if TYPE_CHECKING:
    from dlaunch.collectives.registry import Registry
    from dlaunch.store import Store


class Communicator(Operations):
    """Made by `dlaunch.init()`, `group` and `split`.

    `rank` and `size` are within this communicator. `local_rank` and `local_size` are the process's place
    among all the job's ranks on its node.
    """

    _devices: DeviceEngines

    def __init__(self, registry: Registry, host: Engine, world_ranks: tuple[int, ...], name: str) -> None:
        self._devices = DeviceEngines(registry.membership, world_ranks, name)
        super().__init__(host, registry.membership.rank if registry.membership.checked else None)
        self.local_rank = registry.membership.local_rank
        self.local_size = registry.membership.local_size
        self._registry = registry
        self._world_ranks = world_ranks
        self._name = name
        self._splits = 0
        self._parts: dict[int, tuple[weakref.ref[Communicator], DeviceEngines]] = {}  # by the split's number

    def __repr__(self) -> str:
        state = ", closed" if self._unusable else ", over shared memory" * self._host.shares_memory
        return f"<Communicator rank {self.rank} of {self.size}, {self.backend} on {self.device}{state}>"

    def __reduce__(self) -> str:
        raise UsageError("a communicator belongs to its process, and cannot be pickled or copied")

    @property
    def device(self) -> Device:
        """The rank's current device, until the first call on device memory fixes it."""
        return self._devices.device

    @property
    def backend(self) -> str:
        """The library that moves arrays on `device`. Host arrays always go by MPI."""
        return selection.library(self.device) or self._host.name

    @property
    def store(self) -> Store:
        """A key-value store that all the job's ranks share, empty at the start of each attempt."""
        self._check_usable()
        return self._registry.membership.user_store

    def group(self, ranks: Iterable[int], ring_id: int = 0) -> Communicator:
        """The communicator of these ranks, numbered in this order. Only its members call this.

        The same ranks and ring id give the same object. Another ring id gives an independent one.
        """
        self._check_usable()
        if not isinstance(ranks, Iterable):
            raise UsageError(f"ranks must be a list of ranks, not {ranks!r}")
        members = [member(rank, "each of ranks", self.size) for rank in ranks]
        if len(set(members)) != len(members):
            raise UsageError(f"ranks must not repeat: {members}")
        if self.rank not in members:
            raise UsageError(f"rank {self.rank} is not in {members}; only a group's members call group()")
        key = tuple(self._world_ranks[rank] for rank in members), integer(ring_id, "ring_id")
        return self._registry.cached(*key) or self._run("group", self._registry.create, *key)

    @collective
    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """A new communicator of the ranks that gave the same color, ordered by key, then by rank.

        Every rank calls this. One that passes `color=None` joins none, and gets None.
        """
        choice: tuple[int | None, int] | str
        try:
            choice = None if color is None else integer(color, "color"), integer(key, "key")
        except UsageError as fault:
            choice = f"on rank {self.rank}: {fault}"
        # Decided before the exchange, since the garbage collector may run during it.
        dropped = [number for number, (part, _) in self._parts.items() if part() is None]
        held = [number for number, (_, devices) in self._parts.items() if devices.connected]
        held = [number for number in held if number not in dropped]
        choices, held_by_rank = zip(*self._all_gather_object((choice, held)), strict=True)
        # A vendor's destroy may wait for the other members, so it comes when all have dropped the part.
        for number in sorted(set(dropped).difference(*held_by_rank)):
            self._parts.pop(number)[1].close()
        for other in choices:
            if isinstance(other, str):
                raise UsageError(other)
        self._splits += 1
        if color is None:
            return None
        members = sorted((other[1], rank) for rank, other in enumerate(choices) if other[0] == choice[0])
        world_ranks = tuple(self._world_ranks[rank] for _, rank in members)
        made = self._registry.create(world_ranks, f"{self._name}/split-{self._splits}")
        self._parts[self._splits] = weakref.ref(made), made._devices
        return made

    def close(self) -> None:
        """Release the communicator, on every member. Closing the world closes all. Exiting does it too."""
        if not self._unusable:
            complete_handles(self)
            self._unusable = "this communicator is closed"
            self._try_all_reduce = no_short_cut  # which would keep the engine's memory
            self._registry.release(self)
