"""The CPU time of the launcher's processes and threads, as a rank can read it."""

import time

import psutil


def cpu_seconds(task: int, *, thread: bool) -> float:
    """To the nanosecond, where /proc counts in ticks. Linux makes a task's clock from its id."""
    return time.clock_gettime(~task << 3 | (6 if thread else 2))


def agent_of(benchmark: int) -> int:
    return next(process.pid for process in psutil.Process().parents() if process.ppid() == benchmark)
