"""Watches jobs/uneven_work.py until dlaunch names anything, and judges what it has named."""

from __future__ import annotations

import json
import re
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from support.jobs import Job

CAUSES = {  # and what the report must say
    "function": ("function", "augment ("),
    "loader": ("data", "decode ("),
    "collection": ("gc", "the garbage collector"),
    "quota": ("cpu", "a CPU quota"),
}
DEADLINE = 30.0
FINDING = re.compile(r"^dlaunch: (.*(?: slows |mostly wait).*)$", re.MULTILINE)


class Run(NamedTuple):
    seconds: float  # from the first step
    excess: float  # that the report gives
    said: str
    is_right: bool


def watch(nodes: Sequence[Job], report: Path, cause: str, rank: int) -> Run:
    """The first node writes `report`. The job is stopped at the end."""
    first, deadline = nodes[0], time.monotonic() + 180

    def pause() -> None:
        if first.process.poll() is not None:
            sys.exit("the job ended:\n" + "".join(node.output for node in nodes))
        time.sleep(0.1)

    while "first step" not in first.stdout:
        if time.monotonic() > deadline:
            sys.exit(f"the job finished no step:\n{first.output}")
        pause()
    began = time.monotonic()
    while not (said := FINDING.findall(first.stderr)) and time.monotonic() - began < DEADLINE:
        pause()
    seconds = time.monotonic() - began
    first.process.send_signal(signal.SIGTERM)
    first.wait()
    entries = json.loads(report.read_text())["slow"]
    found = [(slow["rank"], slow["cause"], slow["where"]) for slow in entries]
    if cause in CAUSES:
        kind, where = CAUSES[cause]
        is_right = (
            len(said) == len(found) == 1 and found[0][:2] == (rank, kind) and found[0][2].startswith(where)
        )
    else:
        is_right = not said and not found
    return Run(seconds, entries[0]["excess"] if entries else 0.0, " / ".join(said), is_right)
