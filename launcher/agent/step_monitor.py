"""Follows this node's steps, through all its attempts."""

from __future__ import annotations

from collections.abc import Callable

from dlaunch.launcher.child_channel import ChildMessage
from dlaunch.launcher.steps.figures import History, JobProgress, SlowRank

# The attempt's number, the rank's, and what the rank's listeners have gathered: see child/step_counter.py.
BatchSubscriber = Callable[[int, int, ChildMessage], None]


class StepMonitor:
    def __init__(self) -> None:
        self._subscribers: list[BatchSubscriber] = []
        self._shares: dict[int, tuple[float | None, float]] = {}
        self._slow: dict[int, SlowRank] = {}
        self.is_host_time = False

    def subscribe(self, subscriber: BatchSubscriber) -> None:
        self._subscribers.append(subscriber)

    def hear_batch(self, attempt: int, rank: int, batch: ChildMessage) -> None:
        for subscriber in self._subscribers:
            subscriber(attempt, rank, batch)

    def set_shares(self, rank: int, waiting: float | None, loading: float = 0.0) -> None:
        """Of the last few seconds of one of this node's ranks, for its pace and the history."""
        self._shares[rank] = waiting, loading

    def found_slow(self, slow: SlowRank) -> None:
        """On any node: it reaches all, and the report. It replaces an earlier finding for that rank."""
        self._slow[slow.rank] = slow

    def progress(self) -> JobProgress:
        return JobProgress(slow=list(self._slow.values()), is_host_time=self.is_host_time)

    def history(self) -> History:
        return History()
