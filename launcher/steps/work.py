"""Where the time of steps goes, as ranks tell their agent and as nodes tell each other.

All times are seconds per step, by the rank's own clocks. In a delay it could have run, and had no core.
"""

from __future__ import annotations

from dataclasses import field
from typing import NamedTuple

from dlaunch.launcher.frozen import dataclass


class StepWork(NamedTuple):
    """A rank's timed step, and the stretch of steps since the one before: see child/timing/step_timer.py."""

    step: int
    stretch: int  # its steps, of which this is the last
    seconds: float
    waiting: float  # for other ranks, with the delay meanwhile
    code: float  # whatever is none of the others
    loading: float  # in a DataLoader's `__next__`
    collecting: float  # garbage
    starved: float  # the delay outside waits
    # Of the whole stretch, since a few timed steps would miss a pause that is long and rare:
    all_seconds: float
    all_delayed: float  # within waits too
    all_collecting: float

    @property
    def work(self) -> float:
        return self.code + self.loading + self.collecting


@dataclass(frozen=True)
class RankWork:
    """The mean of a block of steps."""

    rank: int
    seconds: float
    waiting: float  # with what steps that are left out, or were not timed, took longer
    code: float
    loading: float = 0.0
    collecting: float = 0.0
    throttled: float = 0.0  # the delay that a CPU quota explains
    starved: float = 0.0  # the delay outside waits that it does not
    code_error: float = 0.0  # the standard errors of those means
    loading_error: float = 0.0

    @property
    def work(self) -> float:
        return self.code + self.loading + self.collecting + self.throttled


@dataclass(frozen=True)
class StepSpread:
    """The slowest of a node's ranks in one step."""

    step: int
    rank: int
    work: float
    loading: float
    collecting: float
    usual: float  # a usual rank's work in that step


@dataclass(frozen=True)
class GpuClock:
    rank: int
    share: float  # of its highest
    throttles: str = ""  # the driver's reasons, as in "heat and the power brake"


@dataclass(frozen=True)
class NodeWork:
    """A block of steps on one node. Its size depends on neither the ranks nor the steps."""

    host: str
    first_rank: int
    ranks: int
    usual: RankWork
    mean: RankWork
    fastest: RankWork
    slowest: list[RankWork]
    spreads: list[StepSpread] = field(default_factory=list)  # of its last steps
    usual_gpu: GpuClock | None = None
    throttled_gpu: GpuClock | None = None  # the slowest such
    is_host_time: bool = False
