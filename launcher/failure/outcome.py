"""How an attempt and a job end, and which failure is to blame."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["exception", "exit", "signal", "oom", "stall", "node-lost", "store-lost", "startup", "stopped"]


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
    secondary: bool = False  # looks like the result of another failure
    missed_peer: bool = False  # a communication library found another rank gone
    suspect: bool = False  # no failure by itself, but it would explain the secondary ones
    retry: bool = True  # another attempt could end differently


@dataclass(frozen=True)
class Outcome:
    cause: Failure | None = None
    attempts: int = 0
    victims: str = ""  # ranks that failed after the cause, as ranges
    stopped: int = 0  # how many other ranks had to be stopped
    record: str = ""  # the command that shows the ranks' last output
    casualties: list[Failure] = field(default_factory=list)  # whom a tolerant job went on without

    @property
    def exit_code(self) -> int:
        return self.cause.exit_code if self.cause else 0


def find_cause(failures: Sequence[Failure]) -> Failure:
    """The first failure that is not the echo of another. Order is by arrival: hosts share no clock."""
    missed_peer = any(failure.missed_peer for failure in failures)

    def doubt(failure: Failure) -> int:
        if not failure.suspect:
            return 3 if failure.secondary else 0
        return 1 if failure.kind == "exception" else 2 if missed_peer else 4

    return min(failures, key=doubt)


def stopped_by(signum: int, host: str) -> Failure:
    return Failure("stopped", f"stopped by {signal_name(signum)} on {host}", 128 + signum, host, retry=False)


def signal_name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"
