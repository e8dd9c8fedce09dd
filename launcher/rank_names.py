"""What users call a rank.

Inside dlaunch a rank has one number in the whole job. Each world's ranks are numbered in a row, from its
`offset`. Users see the world's name, its `role`, and the rank within it. A job's only world has no name.
A spawned world is named after the role from which it descends, as "spawn1" or "trainer.spawn1".
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Protocol

from dlaunch.launcher import formatting
from dlaunch.launcher.frozen import dataclass

_SPAWN_STRIDE = 1 << 24  # the most ranks that a job can have


class InWorld(Protocol):
    """Such as a rank's view, its failure, or the world itself."""

    @property
    def role(self) -> str: ...

    @property
    def offset(self) -> int: ...


def spawned_world(serial: int, origin: str) -> tuple[int, str]:
    """The offset and the role of an attempt's nth, from 1."""
    return serial * _SPAWN_STRIDE, f"{origin}.spawn{serial}" if origin else f"spawn{serial}"


def is_spawned(world: InWorld) -> bool:
    return world.offset >= _SPAWN_STRIDE


def origin(world: InWorld) -> str:
    """Its role; or if it was spawned, the role from which it descends."""
    return world.role.rpartition(".")[0] if is_spawned(world) else world.role


@dataclass(frozen=True)
class RankNames:
    worlds: tuple[tuple[int, str], ...] = ()  # each one's offset and role, in order

    @classmethod
    def of(cls, known: Iterable[InWorld]) -> RankNames:
        return cls(tuple(sorted({(each.offset, each.role) for each in known if each.role})))

    def _world_of(self, number: int) -> tuple[int, str]:
        return next((world for world in reversed(self.worlds) if world[0] <= number), (0, ""))

    def by_world(self, numbers: Iterable[int]) -> dict[tuple[int, str], list[int]]:
        return {world: list(own) for world, own in itertools.groupby(sorted(numbers), key=self._world_of)}

    def split(self, number: int) -> tuple[str, int]:
        """Its role, and its rank there."""
        offset, role = self._world_of(number)
        return role, number - offset

    def label(self, number: int) -> str:
        """As "3" or "rollout:1": for prefixes and tables, and as options take it."""
        role, rank = self.split(number)
        return f"{role}:{rank}" if role else str(rank)

    def describe(self, *numbers: int) -> str:
        """As "ranks 0-3", or "trainer ranks 0-3 and rollout rank 1": for sentences."""
        return " and ".join(
            f"{role} {formatting.ranks(number - offset for number in own)}".lstrip()
            for (offset, role), own in self.by_world(numbers).items()
        )
