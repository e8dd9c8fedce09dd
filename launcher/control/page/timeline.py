"""Puts the nodes' histories on one time axis. Hosts share no clock, but they begin each attempt together."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.steps.figures import AttemptSummary, History, Interval


@dataclass(frozen=True)
class Timeline:
    attempts: list[AttemptSummary]
    pace: list[Interval]  # each attempt's, by the node that knows most of it
    intervals: list[Interval]  # of all nodes

    @classmethod
    def of(cls, histories: Sequence[History]) -> Timeline:
        attempts: dict[int, AttemptSummary] = {}
        pace: dict[int, list[Interval]] = {}
        intervals: list[Interval] = []
        for history in sorted(
            histories, key=lambda h: min((a.attempt for a in h.attempts), default=math.inf)
        ):
            shift = _shift(history, attempts, intervals)
            for each in history.attempts:
                each = replace(each, began=each.began + shift, ended=each.ended and each.ended + shift)
                attempts[each.attempt] = max(attempts.get(each.attempt, each), each, key=_knowledge)
            own: dict[int, list[Interval]] = {}
            for interval in history.intervals:
                if interval.seconds > 0:
                    own.setdefault(interval.attempt, []).append(
                        replace(interval, began=interval.began + shift)
                    )
            for attempt, found in own.items():
                pace[attempt] = max(pace.get(attempt, found), found, key=lambda i: sum(e.steps for e in i))
                intervals += found
        in_order = [interval for attempt in sorted(pace) for interval in pace[attempt]]
        return cls([attempts[number] for number in sorted(attempts)], in_order, intervals)

    @functools.cached_property
    def seconds(self) -> float:
        return _end(self.attempts, self.intervals)

    def waiting(self, columns: int) -> dict[int, dict[int, float]]:
        """Each rank's mean share, in each of so many equal parts of the time of which anything is known."""
        width = self.seconds / columns
        sums: dict[int, dict[int, list[float]]] = {}
        for interval in self.intervals if width > 0 else ():
            began, ended = interval.began / width, (interval.began + interval.seconds) / width
            for column in range(max(0, int(began)), min(math.ceil(ended), columns)):
                if (overlap := min(ended, column + 1) - max(began, column)) <= 0:
                    continue
                for rank, share in interval.waiting.items():
                    if rank.isdecimal():
                        total = sums.setdefault(int(rank), {}).setdefault(column, [0.0, 0.0])
                        total[0] += share * overlap
                        total[1] += overlap
        return {rank: {at: part / whole for at, (part, whole) in row.items()} for rank, row in sums.items()}


def _shift(history: History, placed: dict[int, AttemptSummary], intervals: list[Interval]) -> float:
    for each in history.attempts:
        if each.attempt in placed:
            return placed[each.attempt].began - each.began
    return _end(list(placed.values()), intervals) if history.attempts else 0.0


def _knowledge(attempt: AttemptSummary) -> tuple[bool, bool, int, float]:
    """A node that was lost has not heard how the attempt ended."""
    return bool(attempt.kind), attempt.ended is not None, attempt.last_step, attempt.age


def _end(attempts: Sequence[AttemptSummary], intervals: Sequence[Interval]) -> float:
    ends = [each.until for each in attempts]
    return max([*ends, *(interval.began + interval.seconds for interval in intervals)], default=0.0)
