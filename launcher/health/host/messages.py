"""What an examination and its examiner say to each other."""

from __future__ import annotations

from dataclasses import dataclass

from dlaunch.launcher.health.host.probes import Reading
from dlaunch.launcher.health.host.report import Setting

MARK = "probe: "  # Python's start-up may print too


@dataclass(frozen=True)
class Request:
    """On standard input, since it holds the token."""

    setting: Setting
    quick: bool
    parent: int


@dataclass(frozen=True)
class News:
    probe: str
    reading: Reading | None = None  # None when it has only begun
