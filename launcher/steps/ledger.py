"""The job's totals, over all its attempts.

Each node adds its own ranks' count to the latest ledger that it knows, and sends that with each status. The
coordinator passes on the one that has come furthest. So no total is lost with a node, and no clocks
are compared.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import field

from dlaunch.launcher import formatting
from dlaunch.launcher.child.steps.step_page import SOURCES
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.steps.figures import JobProgress, SlowRank

_MOST_SLOW = _MOST_SAVES = 8
_LAG = 5.0  # by which news of a step may come late


@dataclass(frozen=True)
class Tally:
    """One rank's steps in one attempt."""

    attempt: int = -1
    source: str = ""
    revision: int = 0  # rises when the source takes its count back
    resumed: int | None = None  # how many were finished before, by the rank's own evidence
    finished: int = 0
    seconds: float = 0.0  # from the end of the first to the end of the last
    rate: float = 0.0  # lately
    weights: float = 0.0  # a digest of those that it began with, or 0
    has_drifted: bool = False  # the optimizer's own count has fallen behind, so a checkpoint's says nothing

    @property
    def mean(self) -> float:
        """The first step counts as a usual one: when it began is not known."""
        return self.seconds / (self.finished - 1) if self.finished > 1 else 0.0

    @property
    def reach(self) -> tuple[int, int, int, int]:
        """Once a source has counted, a lesser one is passed over in later attempts too."""
        source = SOURCES.index(self.source) if self.source in SOURCES else 0
        return source, self.attempt, self.revision, self.finished


@dataclass(frozen=True)
class Save:
    """A checkpoint of the script's own."""

    step: int
    weights: float


@dataclass(frozen=True)
class Earlier:
    """The attempts before the last that counted steps."""

    step: int = 0  # from which that one went on
    kept: int = 0
    kept_seconds: float = 0.0
    redone: int | None = 0
    run: int = 0
    run_seconds: float = 0.0
    elapsed: float = 0.0  # from the start of the first step to the end of that attempt's first
    has_drifted: bool = False


@dataclass(frozen=True)
class Ledger:
    tally: Tally = field(default_factory=Tally)
    earlier: Earlier | None = None

    @property
    def first_step(self) -> int:
        return self.earlier.step if self.earlier else self.tally.resumed or 0

    @property
    def last_step(self) -> int:
        return self.first_step + self.tally.finished

    @property
    def source(self) -> str:
        return self.tally.source if self.tally.finished else ""

    def with_tally(self, tally: Tally, gap: float, saves: Sequence[Save] = ()) -> Ledger:
        """`gap` is the time from this ledger's last step to the tally's first."""
        if tally.reach <= self.tally.reach or not (tally.finished or tally.revision):
            return self
        if tally.source != self.tally.source:  # they count different things
            return Ledger(tally)
        if tally.attempt == self.tally.attempt or not self.source:
            return Ledger(tally, self.earlier)
        last, before, resumed = self.tally, self.earlier or Earlier(), self._resumed_by(tally, saves)
        lost = 0 if resumed is None else min(max(self.last_step - resumed, 0), before.kept + last.finished)
        kept_of_last, lost_of_before = max(last.finished - lost, 0), max(lost - last.finished, 0)
        earlier = Earlier(
            step=self.last_step if resumed is None else resumed,
            kept=before.kept + last.finished - lost,
            kept_seconds=before.kept_seconds * (1 - lost_of_before / max(before.kept, 1))
            + kept_of_last * last.mean,
            redone=None if resumed is None or before.redone is None else before.redone + lost,
            run=before.run + (last.finished if last.mean else 0),
            run_seconds=before.run_seconds + last.finished * last.mean,
            elapsed=self.elapsed + max(gap, 0.0),
            has_drifted=before.has_drifted or last.has_drifted,
        )
        return Ledger(tally, earlier)

    def _resumed_by(self, tally: Tally, saves: Sequence[Save]) -> int | None:
        last = self.tally
        has_drifted = last.has_drifted or bool(self.earlier and self.earlier.has_drifted)
        if tally.resumed is not None and not has_drifted:
            return tally.resumed
        known = (Save(self.first_step, last.weights), *saves) if tally.weights else ()
        return next((save.step for save in known if save.weights == tally.weights), None)

    @property
    def elapsed(self) -> float:
        """From the start of the first step to the end of the last."""
        return (self.earlier.elapsed if self.earlier else self.tally.mean) + self.tally.seconds


@dataclass(frozen=True)
class StepNews:
    """In statuses and orders. Its size grows with nothing."""

    ledger: Ledger = field(default_factory=Ledger)
    idle: float = 0.0  # since the ledger's last step
    slow: list[SlowRank] = field(default_factory=list)
    is_host_time: bool = False
    longest_start: float = 0.0  # of an attempt, up to the end of its first step
    saves: list[Save] = field(default_factory=list)


class StepTotals:
    """What one node, or the coordinator, knows."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.slow: dict[int, SlowRank] = {}
        self._saves: list[Save] = []  # the latest first
        self.is_host_time = False
        self.longest_start = self._last_at = 0.0

    def count(self, tally: Tally, last_at: float) -> None:
        ledger = self.ledger.with_tally(tally, last_at - tally.seconds - self._last_at, self._saves)
        if ledger is not self.ledger:
            self.ledger, self._last_at = ledger, last_at

    def hear(self, news: StepNews | None, now: float) -> None:
        if news is None:
            return
        if news.ledger.tally.reach > self.ledger.tally.reach:
            self.ledger, self._last_at = news.ledger, now - news.idle
        self.is_host_time |= news.is_host_time
        self.longest_start = max(self.longest_start, news.longest_start)
        for slow in news.slow:
            self.add_slow(slow)
        self.add_saves(news.saves)

    def add_saves(self, saves: Sequence[Save]) -> None:
        self._saves = sorted({*self._saves, *saves}, key=lambda save: -save.step)[:_MOST_SAVES]

    def add_slow(self, slow: SlowRank) -> None:
        """The finding that has had the most to explain stands for its rank."""
        if slow.rank not in self.slow or slow.excess > self.slow[slow.rank].excess:
            self.slow[slow.rank] = slow
        if len(self.slow) > _MOST_SLOW:
            del self.slow[min(self.slow.values(), key=lambda each: (each.excess, -each.rank)).rank]

    def news(self, now: float) -> StepNews | None:
        if not self.ledger.tally.source:
            return None
        idle = max(now - self._last_at, 0.0)
        return StepNews(self.ledger, idle, self._slow(), self.is_host_time, self.longest_start, self._saves)

    def progress(self, now: float, attempt: int) -> JobProgress:
        """While the job runs. The step that is under way is not held against it."""
        tally, idle = self.ledger.tally, max(now - self._last_at, 0.0)
        is_stepping = tally.attempt == attempt and idle < max(_LAG, 3 * tally.mean)
        progress = self._progress(0.0 if is_stepping else idle, attempt)
        return dataclasses.replace(progress, rate=tally.rate if is_stepping and progress.source else 0.0)

    def final(self, now: float, attempt: int, *, succeeded: bool) -> JobProgress | None:
        """None if no step was counted. What a job does after its last step is no loss, unless it fails."""
        if not self.ledger.source:
            return None
        return self._progress(0.0 if succeeded else max(now - self._last_at, 0.0), attempt)

    def _progress(self, idle: float, attempt: int) -> JobProgress:
        ledger, restarts = self.ledger, max(attempt, 0)
        if not ledger.source:
            return JobProgress(restarts=restarts, slow=self._slow())
        tally, earlier = ledger.tally, ledger.earlier or Earlier()
        own_seconds, elapsed = tally.finished * tally.mean, ledger.elapsed + idle
        run, run_seconds = (
            earlier.run + (tally.finished if tally.mean else 0),
            earlier.run_seconds + own_seconds,
        )
        goodput = min((earlier.kept_seconds + own_seconds) / elapsed, 1.0) if elapsed else 1.0
        return JobProgress(
            ledger.source,
            ledger.last_step,
            run / run_seconds if run_seconds else 0.0,
            restarts,
            earlier.redone,
            None if earlier.redone is None else round(goodput, 4),
            self.is_host_time,
            self._slow(),
        )

    def _slow(self) -> list[SlowRank]:
        return [self.slow[rank] for rank in sorted(self.slow)]


def describe(progress: JobProgress) -> str:
    """The job's last line."""
    steps, rate = formatting.count(progress.steps, "step"), progress.rate
    if progress.source == "collectives":
        steps += " (by the rhythm of its collectives)"
    parts = [steps]
    if rate:
        parts.append(f"{rate:.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s")
    parts.append(formatting.count(progress.restarts, "restart"))
    if progress.steps_redone is None:
        return ", ".join(parts) + "; steps redone and goodput are unknown, as is the step it went on from"
    parts.append(f"{formatting.count(progress.steps_redone, 'step')} redone")
    if progress.goodput is not None:
        parts.append(f"goodput {progress.goodput:.0%}")
    return ", ".join(parts)
