"""The private folder of one call, and what is left in it for whom."""

from __future__ import annotations

from pathlib import Path

from dlaunch.launcher.failure.outcome import Outcome
from dlaunch.launcher.frozen import dataclass


@dataclass(frozen=True)
class CallRequest:
    nproc: int | None
    job_id: str
    env: dict[str, str]
    packages: dict[str, str]  # those that the function uses, with the file that the caller loaded
    path: list[str]  # the caller's sys.path
    argv: list[str]


@dataclass(frozen=True)
class CallOutcome:
    nproc: int
    outcome: Outcome


@dataclass(frozen=True)
class CallFolder:
    path: Path

    @property
    def request(self) -> Path:
        return self.path / "request.json"

    @property
    def call(self) -> Path:
        return self.path / "call.pickle"

    @property
    def outcome(self) -> Path:
        return self.path / "outcome.json"

    def result(self, rank: int) -> Path:
        return self.path / f"result-{rank}.pickle"

    def error(self, rank: int) -> Path:
        return self.path / f"error-{rank}.pickle"
