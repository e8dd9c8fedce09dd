"""The public communicator, and the registry of those that stem from one world."""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Iterable
from functools import partial

from dlaunch.collectives import device_engines
from dlaunch.collectives.arguments import integer, member
from dlaunch.collectives.calls import collective
from dlaunch.collectives.context import RankContext
from dlaunch.collectives.device import Device, selection
from dlaunch.collectives.device_engines import DeviceEngines
from dlaunch.collectives.errors import PeerRefused, UsageError
from dlaunch.collectives.group import Group, complete_handles
from dlaunch.collectives.group_factory import form_group, uninterrupted
from dlaunch.collectives.operations import Operations
from dlaunch.collectives.progress import inside
from dlaunch.store import Store

Ranks = tuple[int, ...]
Ring = int | str  # the user's ring id, or the name of a split


class Communicator(Operations):
    """Made by `dlaunch.init()`, `group` and `split`.

    `rank` and `size` are within this communicator. `local_rank` and `local_size` are the process's place
    among all the job's ranks on its node.
    """

    def __init__(self, registry: Registry, group: Group) -> None:
        super().__init__(group)
        assert group.devices
        self.local_rank, self.local_size = registry.context.local_place
        self._registry, self._devices = registry, group.devices
        self._splits = 0
        self._parts: dict[int, tuple[weakref.ref[Communicator], DeviceEngines]] = {}  # by the split's number

    def __repr__(self) -> str:
        transport = self._host.transport
        state = ", closed" if self._group.unusable else transport and f", over {transport}"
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
        self._group.check_open()
        return self._registry.context.user_store

    def group(self, ranks: Iterable[int], ring_id: int = 0) -> Communicator:
        """The communicator of these ranks, numbered in this order. Only its members call this.

        The same ranks and ring id give the same object. Another ring id gives an independent one.
        """
        self._group.check_open()
        if not isinstance(ranks, Iterable):
            raise UsageError(f"ranks must be a list of ranks, not {ranks!r}")
        members = [member(rank, "each of ranks", self.size) for rank in ranks]
        if len(set(members)) != len(members):
            raise UsageError(f"ranks must not repeat: {members}")
        if self.rank not in members:
            raise UsageError(f"rank {self.rank} is not in {members}; only a group's members call group()")
        key = tuple(self._group.ranks[rank] for rank in members), integer(ring_id, "ring_id")
        if cached := self._registry.cached(*key):
            return cached
        with inside("group"):
            try:
                return self._registry.create(*key)
            except self._host.errors as error:
                raise self._group.failure("group", error) from None

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """A new communicator of the ranks that gave the same color, ordered by key, then by rank.

        Every rank calls this. One that passes `color=None` joins none, and gets None.
        """
        formed: list[Communicator] = []
        try:
            return self._split(color, key, formed)
        except BaseException as error:
            self._group.abort_unless_in_step(error)
            for part in formed:  # the other members have it
                part._group.abort()
            raise

    @collective
    def _split(self, color: int | None, key: int, formed: list[Communicator]) -> Communicator | None:
        choice: tuple[int | None, int] | str
        try:
            choice = None if color is None else integer(color, "color"), integer(key, "key")
        except UsageError as fault:
            choice = f"on rank {self.rank}: {fault}"
        # Decided before the exchange, since the garbage collector may run during it.
        dropped = [number for number, (part, _) in self._parts.items() if part() is None]
        held = [number for number, (_, devices) in self._parts.items() if devices.connected]
        held = [number for number in held if number not in dropped]
        # Not by all_gather_object, which takes an interruption after its transfer to be harmless.
        choices, held_by_rank = zip(*map(pickle.loads, self._all_gather_pickles((choice, held))), strict=True)
        # A vendor's destroy may wait for the other members, so it comes when all have dropped the part.
        for number in sorted(set(dropped).difference(*held_by_rank)):
            self._parts.pop(number)[1].close()
        for other in choices:
            if isinstance(other, str):
                raise (UsageError if other == choice else PeerRefused)(other)
        self._splits += 1
        members = sorted((other[1], rank) for rank, other in enumerate(choices) if other[0] == choice[0])
        world_ranks = None if color is None else tuple(self._group.ranks[rank] for _, rank in members)
        form = partial(self._form_part, world_ranks, formed)
        return uninterrupted(form) if self.size > 1 else form()

    def _form_part(self, world_ranks: Ranks | None, formed: list[Communicator]) -> Communicator | None:
        self._host.barrier()  # past this, no rank is interrupted, so none waits for one that is
        try:
            if world_ranks is None:
                return None
            made = self._registry.create(world_ranks, f"{self._group.name}/split-{self._splits}")
            self._parts[self._splits] = weakref.ref(made), made._devices
            formed.append(made)
            return made
        finally:
            self._host.barrier()  # or a rank that has gone on could abort one that is still in the first

    def close(self) -> None:
        """Release the communicator, on every member. Closing the world closes all. Exiting does it too."""
        if not self._group.unusable:
            complete_handles(self._group)
            self._group.disable("this communicator is closed")
            self._registry.release(self)


class Registry:
    """Communicators by their ranks in the job and their ring."""

    def __init__(self, context: RankContext, timeout: float) -> None:
        self.context, self._timeout = context, timeout
        self._open = weakref.WeakValueDictionary[tuple[Ranks, Ring], Communicator]()
        # A group can be asked for again, so it is kept. A split cannot, and MPI has only about 2,000
        # communicators to give, so the engine of one that the user has dropped is closed.
        self._kept: set[Communicator] = set()
        self._owners: dict[Group, weakref.ref[Communicator]] = {}
        self.world = self._add(form_group(context, tuple(range(context.size)), 0, timeout), 0)

    def cached(self, ranks: Ranks, ring: Ring) -> Communicator | None:
        return self._open.get((ranks, ring))

    def create(self, ranks: Ranks, ring: Ring) -> Communicator:
        self._close_dropped()
        world, is_split = self.world._group, isinstance(ring, str)
        return self._add(
            form_group(self.context, ranks, ring, self._timeout, world=world, once=is_split), ring
        )

    def release(self, communicator: Communicator) -> None:
        for key, other in list(self._open.items()):
            if other is communicator:
                del self._open[key]
            elif communicator is self.world:
                other.close()
        self._kept.discard(communicator)
        del self._owners[communicator._group]
        with inside("close"):
            communicator._devices.close()
            communicator._host.close()
            if communicator is self.world:
                device_engines.close_all()
                self._close_dropped()
                self.context.close()

    def disable(self, reason: str) -> None:
        for group in self._owners:
            group.disable(reason)

    def _add(self, group: Group, ring: Ring) -> Communicator:
        communicator = self._open[group.ranks, ring] = Communicator(self, group)
        self._owners[group] = weakref.ref(communicator)
        if isinstance(ring, int):
            self._kept.add(communicator)
        return communicator

    def _close_dropped(self) -> None:
        for group in [group for group, owner in self._owners.items() if owner() is None]:
            del self._owners[group]
            group.host.close()


def abort_subgroups(world: Communicator) -> None:
    """Abort every group that `subgroup` may have given, the world too."""
    for (ranks, ring), communicator in list(world._registry._open.items()):
        if ring == 0 and list(ranks) == sorted(ranks):
            communicator._group.abort()


def subgroup(world: Communicator, ranks: Ranks) -> Group:
    """As `world.group(ranks)` for sorted, valid ranks, without the cost of checking them each time."""
    if len(ranks) == world.size:
        return world._group
    return (world._registry.cached(ranks, 0) or world.group(ranks))._group
