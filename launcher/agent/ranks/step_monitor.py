"""Follows this node's steps, through all its attempts. It reads the ranks' counts with each heartbeat."""

from __future__ import annotations

import dataclasses
import os
import time
from collections import deque
from collections.abc import Callable

from dlaunch.launcher import events
from dlaunch.launcher.child import channel, system
from dlaunch.launcher.child.steps import step_page
from dlaunch.launcher.child_channel import ChildMessage
from dlaunch.launcher.failure import verdict
from dlaunch.launcher.failure.outcome import Outcome
from dlaunch.launcher.failure.views import RankView
from dlaunch.launcher.steps.figures import AttemptSummary, History, Interval, JobProgress, RankPace, SlowRank
from dlaunch.launcher.steps.history import HistoryLog
from dlaunch.launcher.steps.ledger import Save, StepNews, StepTotals, Tally

# The attempt's number, the rank's, and what its listeners have gathered: see child/steps/step_counter.py.
BatchSubscriber = Callable[[int, int, ChildMessage], None]

_LATELY = 5.0  # seconds, or else one step
_READINGS = 16


class _RankCount:
    def __init__(self, attempt: int, fd: int) -> None:
        self.fd, self.tally = fd, Tally(attempt)
        self.last_at = self.due_since = 0.0
        self.waiting: float | None = None
        self.loading = 0.0
        self.saves: list[float] = []  # as in the page
        self._readings: deque[tuple[int, float]] = deque(maxlen=_READINGS)  # the count, and its time

    def read(self) -> None:
        page, readings, before = step_page.read(self.fd), self._readings, self.tally
        source, finished = step_page.SOURCES[int(page[step_page.SOURCE])], int(page[step_page.FINISHED])
        revision, self.due_since = int(page[step_page.REVISION]), page[step_page.DUE_SINCE]
        self.saves = page[step_page.SAVES :]
        if (source, revision) != (before.source, before.revision):
            self.tally = Tally(before.attempt, source, revision)
        if finished <= self.tally.finished:
            return
        self.last_at, first_at = page[step_page.LAST_AT], page[step_page.FIRST_AT]
        if not self.tally.finished:
            readings.clear()
            readings.append((1, first_at))
        readings.append((finished, self.last_at))
        while len(readings) > 2 and self.last_at - readings[1][1] >= _LATELY:
            readings.popleft()
        counted, since = readings[0]
        resumed = int(page[step_page.RESUMED])
        self.tally = Tally(
            self.tally.attempt,
            source,
            revision,
            None if resumed == step_page.UNKNOWN else resumed,
            finished,
            seconds=self.last_at - first_at,
            rate=(finished - counted) / (self.last_at - since) if self.last_at > since else 0.0,
            weights=page[step_page.WEIGHTS],
            has_drifted=bool(page[step_page.HAS_DRIFTED]),
        )


class StepMonitor:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._began = clock, clock()
        self._subscribers: list[BatchSubscriber] = []
        self._totals, self._log = StepTotals(), HistoryLog()
        self._attempt = -1  # the last in which this node had a part
        self._ranks: dict[int, _RankCount] = {}
        self._logged: tuple[Tally, float] | None = None  # where the history ends, and when that was
        self._final: JobProgress | None = None
        self._attempt_began = self._debugged_at = self._began
        self.is_host_time = False

    # The ranks

    def attach(self, rank: int) -> dict[int, int]:
        """Returns the rank's page, by the number that it is to know it by."""
        if earlier := self._ranks.pop(rank, None):
            os.close(earlier.fd)
        try:
            with open(system.anonymous_file("steps"), "r+b", buffering=0) as file:
                file.write(step_page.blank())
                self._ranks[rank] = _RankCount(self._attempt, os.dup(file.fileno()))
                return {channel.STEPS_FD: os.dup(file.fileno())}
        except OSError:  # the job can do without
            return {}

    def subscribe(self, subscriber: BatchSubscriber) -> None:
        self._subscribers.append(subscriber)

    def hear_batch(self, attempt: int, rank: int, batch: ChildMessage) -> None:
        for subscriber in self._subscribers:
            subscriber(attempt, rank, batch)

    def set_shares(self, rank: int, waiting: float | None, loading: float = 0.0) -> None:
        """Of the last few seconds of one of this node's ranks, for its pace and the history."""
        if count := self._ranks.get(rank):
            count.waiting, count.loading = waiting, loading

    def found_slow(self, slow: SlowRank) -> None:
        """On any node: it reaches all, and the report."""
        self._totals.add_slow(slow)

    def with_steps(self, view: RankView, held_up: float) -> RankView:
        """`held_up` is when something that is no fault of the ranks last kept them from running."""
        if not (count := self._ranks.get(view.rank)):
            return view
        count.read()
        tally, ledger, pace = count.tally, self._totals.ledger, None
        if tally.finished:
            first = ledger.first_step if ledger.tally.attempt == tally.attempt else tally.resumed or 0
            seconds = 1 / tally.rate if tally.rate else 0.0
            pace = RankPace(first + tally.finished, seconds, count.waiting, count.loading)
        if view.state == "debugger":
            self._debugged_at = self._clock()
        since = self._clock() - max(count.last_at, count.due_since, held_up, self._debugged_at)
        is_due = count.due_since > 0 and view.is_in_script
        return dataclasses.replace(view, pace=pace, since_step=since, is_step_due=is_due)

    # The other nodes

    def news(self) -> StepNews | None:
        self._read()
        return self._totals.news(self._clock())

    def hear(self, news: StepNews | None) -> None:
        self._read()  # first, since this node knows best when its own steps finished
        self._totals.hear(news, self._clock())
        self._note_steps()

    # The job

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Joined):
            self._begin_attempt(event.attempt)
        elif isinstance(event, events.AttemptFailed):
            self._end_attempt(event.outcome)

    def conclude(self, outcome: Outcome) -> Outcome:
        """With the coordinator's totals, or else this node's."""
        self._end_attempt(outcome)
        own = self._totals.final(self._clock(), outcome.attempts - 1, succeeded=outcome.cause is None)
        self._final = outcome.progress or own
        return dataclasses.replace(outcome, progress=self._final)

    @property
    def has_counted(self) -> bool:
        """On any node, in the latest attempt."""
        ledger = self._totals.ledger
        return bool(ledger.source) and ledger.tally.attempt == self._attempt

    @property
    def longest_start(self) -> float:
        """Of an attempt, up to the end of its first step."""
        return self._totals.longest_start

    def progress(self) -> JobProgress:
        self._read()
        attempt = max(self._attempt, self._totals.ledger.tally.attempt)
        return self._final or self._totals.progress(self._clock(), attempt)

    def history(self) -> History:
        self._read()
        self._log.amend_attempt(self._attempt, age=round(self._clock() - self._attempt_began, 3))
        return self._log.history()

    def _begin_attempt(self, attempt: int) -> None:
        self._read()
        self._log.end_attempt(self._attempt, self._clock() - self._began, "restart")
        for count in self._ranks.values():
            os.close(count.fd)
        self._attempt, self._attempt_began, self._ranks, self._logged = attempt, self._clock(), {}, None
        step = self._totals.ledger.last_step
        self._log.begin_attempt(
            AttemptSummary(attempt, round(self._clock() - self._began, 3), None, step, step)
        )

    def _end_attempt(self, outcome: Outcome) -> None:
        self._read()
        kind, cause = (outcome.cause.kind, verdict.headline(outcome.cause)) if outcome.cause else ("", "")
        self._log.end_attempt(outcome.attempts - 1, self._clock() - self._began, kind, cause)

    def _read(self) -> None:
        self._totals.is_host_time |= self.is_host_time
        for count in self._ranks.values():
            count.read()
        # The rank that has come furthest speaks for the job: a lost node's last count is always behind.
        furthest = max(self._ranks.values(), key=lambda count: count.tally.reach, default=None)
        if furthest and furthest.tally.source:
            self._totals.count(furthest.tally, furthest.last_at)
            self._note_interval(furthest.tally, furthest.last_at)
            self._note_steps()
            self._note_saves()

    def _note_saves(self) -> None:
        ledger = self._totals.ledger
        for count in self._ranks.values():
            if count.tally.reach[:-1] == ledger.tally.reach[:-1]:
                pairs = zip(count.saves[::2], count.saves[1::2], strict=True)
                self._totals.add_saves([Save(ledger.first_step + int(n), seen) for n, seen in pairs if seen])

    def _note_steps(self) -> None:
        if (ledger := self._totals.ledger).source:
            self._log.amend_attempt(
                ledger.tally.attempt, first_step=ledger.first_step, last_step=ledger.last_step
            )

    def _note_interval(self, tally: Tally, last_at: float) -> None:
        if not tally.finished or tally.source != self._totals.ledger.source:
            return
        if self._logged is None or self._logged[0].reach[:-1] != tally.reach[:-1]:
            first_at = last_at - tally.seconds
            self._logged = dataclasses.replace(tally, finished=1), first_at
            self._totals.longest_start = max(self.longest_start, first_at - self._attempt_began)
            self._log.forget_intervals(tally.attempt)
        logged, since = self._logged
        if tally.finished > logged.finished and last_at > since:
            waiting = {
                str(rank): count.waiting for rank, count in self._ranks.items() if count.waiting is not None
            }
            steps = tally.finished - logged.finished
            self._log.add(Interval(tally.attempt, since - self._began, last_at - since, steps, waiting))
            self._logged = tally, last_at
