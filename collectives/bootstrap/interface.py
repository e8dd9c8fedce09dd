"""What both bootstraps do, and the words for their failure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from dlaunch.collectives.errors import BootstrapTimeout
from dlaunch.collectives.flags import UNIFIED_COMM


class Meeting(NamedTuple):
    """One handing over of an id. `name` is the same on all members, and used once in an attempt."""

    name: str
    ranks: tuple[int, ...]  # in the world; the first makes the id
    timeout: float

    def timed_out(self, missing: Sequence[int]) -> BootstrapTimeout:
        return BootstrapTimeout(
            f"the group of ranks {abridged(self.ranks)} did not form in {self.timeout:g} s: "
            f"still waiting for rank{'s' * (len(missing) > 1)} {abridged(missing)}. Every member must make "
            f"the same init, group and split calls in the same order, with the same {UNIFIED_COMM}",
            missing,
        )


class Bootstrap(Protocol):
    def share(self, meeting: Meeting, group_id: bytes | None) -> bytes:
        """The first rank passes the id, the others None. All get it back, or BootstrapTimeout."""


def abridged(items: Sequence[object], most: int = 16) -> str:
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"
