"""A group of ranks: its collectives, and the groups made from it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from dlaunch.collectives.arguments import integer, member
from dlaunch.collectives.arrays.buffer import HOST
from dlaunch.collectives.calls import collective, complete_handles
from dlaunch.collectives.engines.engine import Engine
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.operations import Operations

if TYPE_CHECKING:
    from dlaunch.collectives.registry import Registry
    from dlaunch.store import Store


class Communicator(Operations):
    """Made by `dlaunch.init()`, `group` and `split`.

    `rank` and `size` are within this communicator. `local_rank` and `local_size` are the process's place
    among all the job's ranks on its node.
    """

    def __init__(self, registry: Registry, host: Engine, world_ranks: tuple[int, ...], name: str) -> None:
        super().__init__(host, registry.membership.rank if registry.membership.checked else None)
        self.local_rank = registry.membership.local_rank
        self.local_size = registry.membership.local_size
        self.device = HOST
        self.backend = host.name
        self._registry = registry
        self._world_ranks = world_ranks
        self._name = name
        self._splits = 0

    def __repr__(self) -> str:
        state = ", closed" if self._unusable else ""
        return f"<Communicator rank {self.rank} of {self.size}, {self.backend} on {self.device}{state}>"

    def __reduce__(self) -> str:
        raise UsageError("a communicator belongs to its process, and cannot be pickled or copied")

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
        choices = self._all_gather_object(choice)
        for other in choices:
            if isinstance(other, str):
                raise UsageError(other)
        self._splits += 1
        if color is None:
            return None
        members = sorted((other[1], rank) for rank, other in enumerate(choices) if other[0] == choice[0])
        world_ranks = tuple(self._world_ranks[rank] for _, rank in members)
        return self._registry.create(world_ranks, f"{self._name}/split-{self._splits}")

    def close(self) -> None:
        """Release the communicator, on every member. Closing the world closes all. Exiting does it too."""
        if not self._unusable:
            complete_handles(self)
            self._unusable = "this communicator is closed"
            self._registry.release(self)
