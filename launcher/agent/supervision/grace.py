"""How long the processes that are to end may take. No I/O and no clock.

Invariants:
- After a failure every rank has the halt's few seconds. They become the whole grace for as long as any
  rank of the job is at work, since the blocked ones may be waiting for it.
- A rank is at work until it has been seen not to be.
- However many halts follow the first, all is over before the coordinator gives the node up. Neither
  counts the time at a prompt.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.messages import FAILURE_GRACE, Halt

# Ranks that simply end are gone before this, so an ordinary restart examines none.
_FIRST_EXAMINATION = 0.8
_EXAMINATION_PERIOD = 0.5


@dataclass(frozen=True)
class ExamineRanks:
    """Answer with `RanksExamined`."""


@dataclass(frozen=True)
class Activity:
    """Of a rank, with the processes that it started."""

    rank: int
    idle: str = ""  # why it is not at work, such as "blocked in all_reduce"
    saving: bool = False  # a checkpoint that all ranks write together
    handling: bool = False  # an exception
    has_exited: bool = False  # and this is about what it left


@dataclass(frozen=True)
class RanksExamined:
    ranks: list[Activity]  # those of which any process is left


class Grace:
    def __init__(self, ends: float = math.inf) -> None:
        self._ends = self._ends_at_work = ends
        self._first_halt = self.next_examination = math.inf
        self._found: list[Activity] = []
        self.is_watching = self._is_extended = False

    def halt(self, halt: Halt, whole_grace: float, now: float) -> None:
        first = self._first_halt = min(self._first_halt, now)
        self._ends = self._ends_at_work = min(now + halt.grace, first + whole_grace + FAILURE_GRACE)
        if halt.after_failure and not halt.fenced:
            self._ends_at_work = max(self._ends, first + whole_grace)

    def begin_anew(self, halt: Halt, whole_grace: float, now: float) -> None:
        """A debugger's prompt has held the halt until now."""
        self._first_halt = now
        self.halt(halt, whole_grace, now)

    def left(self, now: float, *, all_blocked: bool) -> float:
        return (self._ends if all_blocked else self._ends_at_work) - now

    def extends_now(self, now: float) -> bool:
        """True once: when the halt's few seconds are over, and there is more for those at work."""
        was_extended, self._is_extended = self._is_extended, self._ends <= now < self._ends_at_work
        return self._is_extended and not was_extended

    def watch(self, now: float) -> None:
        self.is_watching, self.next_examination = True, now + _FIRST_EXAMINATION

    def stop_watching(self) -> None:
        self.is_watching, self.next_examination = False, math.inf

    def step(self, now: float) -> list[ExamineRanks]:
        if now < self.next_examination:
            return []
        self.next_examination = math.inf
        return [ExamineRanks()]

    def hear(self, examined: RanksExamined, now: float) -> None:
        self._found, self.next_examination = examined.ranks, now + _EXAMINATION_PERIOD

    def at_work(self, living: Collection[int]) -> list[int]:
        idle = {each.rank for each in self._found if each.idle}
        return sorted({*living, *(each.rank for each in self._found if each.has_exited)} - idle)

    def idle(self, living: Collection[int]) -> dict[str, list[int]]:
        """The others, by the reason."""
        ranks: dict[str, list[int]] = {}
        for each in self._found:
            if each.idle and (each.rank in living or each.has_exited):
                ranks.setdefault(each.idle, []).append(each.rank)
        return ranks
