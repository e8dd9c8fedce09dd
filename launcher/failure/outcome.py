"""How a rank, an attempt and a job end."""

from __future__ import annotations

import signal
from dataclasses import replace
from typing import Literal

from dlaunch.launcher.failure.views import RankView
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rank_names import RankNames
from dlaunch.launcher.steps.figures import JobProgress

Kind = Literal[
    "exception", "exit", "signal", "oom", "stall", "node-lost", "store-lost", "startup", "stopped", "internal"
]
# What a failure looks like by itself. root_cause.py weighs it against the others.
Blame = Literal[
    "cause",
    "victim",  # it looks like the result of another failure
    "peer-gone",  # a victim whose communication library found another rank gone
    "disconnected",  # it lost a connection of its own, which may have led to another role
    "timed-out",  # a victim that gave up waiting for another rank
    "suspect",  # no failure by itself, but it would explain the victims
    "observed",  # no failure: it tells where a rank was when the others gave up
    "cut-short",  # no failure: it lists a node's ranks that were killed when the grace ended
    "blocked",  # no failure: a firewall is in the way, which would explain the victims
]


@dataclass(frozen=True)
class Failure:
    kind: Kind
    message: str
    exit_code: int
    host: str | None = None
    rank: int | None = None
    detail: str = ""  # the traceback, the stack or the last lines
    hint: str = ""  # what to do about it
    log: str = ""  # where the rank's whole output is
    blame: Blame = "cause"
    retry: bool = True  # another attempt could end differently
    ranks: tuple[int, ...] = ()  # that were cut short; or those that it may have waited for, if known
    view: RankView | None = None  # where it was, if it waited for a peer or was observed
    shown: bool = False  # the rank itself has put its traceback on its node's console
    role: str = ""  # of the rank's world: see rank_names.py
    offset: int = 0
    program: str = ""  # the rank's, where its world has several, or was spawned

    @property
    def who(self) -> str:
        """As "rank 3"; empty if it is no rank's."""
        return "" if self.rank is None else RankNames.of([self]).describe(self.rank)

    def of_rank(self, rank: RankView | Failure) -> Failure:
        return replace(
            self, host=rank.host, rank=rank.rank, role=rank.role, offset=rank.offset, program=rank.program
        )

    @property
    def has_failed(self) -> bool:
        return self.blame not in ("suspect", "observed", "cut-short", "blocked")

    @property
    def key(self) -> tuple[int | None, str]:
        """A node's later record replaces its earlier one with the same key."""
        return self.rank, "" if self.has_failed else f"{self.blame} {self.role}".rstrip()


@dataclass(frozen=True)
class Outcome:
    cause: Failure | None = None
    attempts: int = 0
    victims: str = ""  # ranks that failed after the cause, as ranges
    stopped: int = 0  # how many other ranks had to be stopped
    record: str = ""  # the command that shows the ranks' last output
    whole_job: bool = False  # otherwise it tells why one node left, and the job may go on
    cut_short: str = ""  # ranks that were still at work when the grace ended, as ranges
    cancelled_restarts: int = 0  # that were left, but cannot mend the cause
    progress: JobProgress | None = None  # of a job that has ended, if it counted steps
    rank_restarts: int = 0  # of single ranks, within attempts

    @property
    def exit_code(self) -> int:
        return self.cause.exit_code if self.cause else 0


def stopped_by(signum: int, host: str) -> Failure:
    return Failure("stopped", f"stopped by {signal_name(signum)} on {host}", 128 + signum, host, retry=False)


def signal_name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"
