"""A node's steps over time, in a bounded number of intervals."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any

from dlaunch.launcher.steps.figures import AttemptSummary, History, Interval

MOST_INTERVALS, MOST_ATTEMPTS = 120, 50
_FIRST_WIDTH = 0.5
_MOST_COMBINED = 64  # a record has room for no more


class HistoryLog:
    def __init__(self) -> None:
        self._intervals: list[Interval] = []
        self._attempts: dict[int, AttemptSummary] = {}
        self._width = _FIRST_WIDTH  # seconds that an interval has before the next begins

    def add(self, interval: Interval) -> None:
        last = self._intervals[-1] if self._intervals else None
        if last and last.attempt == interval.attempt and last.seconds < self._width:
            self._intervals[-1] = _joined(last, interval)
            return
        self._intervals.append(interval)
        if len(self._intervals) > MOST_INTERVALS:
            self._intervals = _halved(self._intervals)
            self._width = sum(each.seconds for each in self._intervals) / len(self._intervals)

    def forget_intervals(self, attempt: int) -> None:
        """Its steps are counted anew."""
        self._intervals = [each for each in self._intervals if each.attempt != attempt]

    def begin_attempt(self, summary: AttemptSummary) -> None:
        self._attempts[summary.attempt] = summary
        if len(self._attempts) > MOST_ATTEMPTS:
            del self._attempts[min(self._attempts)]

    def amend_attempt(self, attempt: int, **changes: Any) -> None:
        """One in which this node had no part is passed over."""
        if attempt in self._attempts:
            self._attempts[attempt] = dataclasses.replace(self._attempts[attempt], **changes)

    def end_attempt(self, attempt: int, ended: float, kind: str, cause: str = "") -> None:
        """Only the first word of it counts."""
        if attempt in self._attempts and self._attempts[attempt].ended is None:
            self.amend_attempt(attempt, ended=round(ended, 3), kind=kind, cause=cause[:300])

    def history(self) -> History:
        return History([_rounded(each) for each in self._intervals], list(self._attempts.values()))


def shrunk(history: History) -> History:
    """About half the size. The intervals go before the attempts do."""
    if len(history.intervals) > max(len(history.attempts), 1):
        return History([_rounded(each) for each in _halved(history.intervals)], history.attempts)
    return History(_newer_half(history.intervals), _newer_half(history.attempts))


def combined(histories: Sequence[History]) -> History | None:
    """Of nodes that were started together: the longest, with the waiting of all their ranks."""
    if not histories:
        return None
    longest = max(histories, key=lambda each: (len(each.attempts), len(each.intervals)))
    waiting = [dict(interval.waiting) for interval in longest.intervals]
    for other in histories[:_MOST_COMBINED]:
        starts = [theirs.began for theirs in other.intervals]
        for interval, shares in zip(longest.intervals if starts else (), waiting, strict=False):
            theirs = other.intervals[max(bisect.bisect(starts, interval.began + interval.seconds / 2) - 1, 0)]
            if theirs.attempt == interval.attempt:
                shares.update(theirs.waiting)
    pairs = zip(longest.intervals, waiting, strict=True)
    return History([dataclasses.replace(each, waiting=shares) for each, shares in pairs], longest.attempts)


def _newer_half(items: list[Any]) -> list[Any]:
    return items[(len(items) + 1) // 2 :]


def _halved(intervals: list[Interval]) -> list[Interval]:
    """Neighbours of one attempt are joined. If the attempts are too many for that, the oldest go."""
    result: list[Interval] = []
    is_single = False
    for interval in intervals:
        if is_single := not (is_single and result[-1].attempt == interval.attempt):
            result.append(interval)
        else:
            result[-1] = _joined(result[-1], interval)
    return result[-max(len(intervals) * 3 // 4, 1) :]


def _joined(first: Interval, second: Interval) -> Interval:
    seconds = first.seconds + second.seconds
    weight = second.seconds / seconds if seconds else 0.5
    waiting = first.waiting | {
        rank: share * weight + first.waiting.get(rank, share) * (1 - weight)
        for rank, share in second.waiting.items()
    }
    return Interval(first.attempt, first.began, seconds, first.steps + second.steps, waiting)


def _rounded(interval: Interval) -> Interval:
    waiting = {rank: round(share, 3) for rank, share in interval.waiting.items()}
    began, seconds = round(interval.began, 3), round(interval.seconds, 4)
    return dataclasses.replace(interval, began=began, seconds=seconds, waiting=waiting)
