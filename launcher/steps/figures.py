"""What is known of a job's steps. The record keeps these, so add fields with defaults, and remove none.

Times are durations, or seconds since the node's agent started: hosts share no clock.
"""

from __future__ import annotations

from dataclasses import field

from dlaunch.launcher.frozen import dataclass


@dataclass(frozen=True)
class RankPace:
    """One rank's last few seconds."""

    step: int  # how many are finished
    step_seconds: float  # the mean
    waiting: float | None = None  # the share spent waiting for other ranks, if it can be told
    loading: float = 0.0  # the share spent waiting for data


@dataclass(frozen=True)
class SlowRank:
    rank: int
    host: str
    excess: float  # its own work over a usual rank's, less 1
    where: str  # the extra time goes, as in "decode (data.py:14)"
    cause: str = ""  # "function", "data", "gc", "cpu" or "gpu"; empty if it could not be told
    role: str = ""  # of its world: see rank_names.py
    offset: int = 0

    def as_json(self) -> dict[str, object]:
        fields = {name: getattr(self, name) for name in ("host", "excess", "where", "cause")}
        return {"rank": self.rank - self.offset, **fields, **({"role": self.role} if self.role else {})}


@dataclass(frozen=True)
class Interval:
    """A stretch of one attempt, on one node. Neighbours are merged as the job grows old."""

    attempt: int
    began: float
    seconds: float
    steps: int  # that finished in it
    waiting: dict[str, float] = field(default_factory=dict)  # each rank's share


@dataclass(frozen=True)
class AttemptSummary:
    attempt: int
    began: float
    ended: float | None = None
    first_step: int = 0  # how many were finished when it began
    last_step: int = 0  # and now, or at its end
    kind: str = ""  # of the failure that ended it; "restart" if one was asked for
    cause: str = ""  # that failure's message
    age: float = 0.0  # when the node last looked

    @property
    def until(self) -> float:
        """Its end, or the last time at which it was seen to run."""
        return self.began + self.age if self.ended is None else self.ended


@dataclass(frozen=True)
class JobProgress:
    source: str = ""  # "state", "optimizer" or "collectives"; empty while no step has been counted
    steps: int = 0
    rate: float = 0.0  # steps a second: lately, or overall once the job has ended
    restarts: int = 0
    steps_redone: int | None = 0  # None if it is not known from which step an attempt went on
    goodput: float | None = None  # the share of the time since the first step that went into kept steps
    is_host_time: bool = False  # the ranks use devices, which the host runs ahead of
    slow: list[SlowRank] = field(default_factory=list)


@dataclass(frozen=True)
class History:
    """Bounded, however long the job runs."""

    intervals: list[Interval] = field(default_factory=list)
    attempts: list[AttemptSummary] = field(default_factory=list)
