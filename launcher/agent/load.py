"""Tells a host that is overloaded from one that is at fault, by how long runnable work waits for a core.

The load average would not do: it counts other containers' cores, and processes stuck in the kernel.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

# Shares of the time spent waiting. Less of it explains a missed deadline than deserves a warning by itself.
OVERLOADED, CONTENDED = 0.75, 0.6
_WORK, _LONGEST = 0.05, 0.4
CHECK = "load"  # the name of the warning
FIX = "see what else runs here (top) and any CPU quota (cpu.max), then check again"


def waiting_share() -> float:
    """Of a short computation. None of the checks may be running, or they would be the load."""
    began, cpu_began = time.monotonic(), time.thread_time()
    while True:
        cpu, elapsed = time.thread_time() - cpu_began, time.monotonic() - began
        if cpu >= _WORK or elapsed >= _LONGEST:
            return max(0.0, 1 - cpu / elapsed)


def wanting_a_core(pids: Mapping[str, int]) -> list[str]:
    """Those that are runnable, or whose descendants are. The load is not what holds up the others."""
    import psutil

    found = []
    for name, pid in pids.items():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if _is_runnable(process) or any(map(_is_runnable, process.children(recursive=True))):
                found.append(name)
    return found


def _is_runnable(process: psutil.Process) -> bool:
    return process.is_running() and process.status() == "running"


def describe(share: float, consequence: str = "") -> str:
    detail = f"the host is overloaded: work waits for a core {min(share, 0.99):.0%} of the time"
    return detail + (consequence and f", so {consequence}")
