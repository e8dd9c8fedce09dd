"""How far this rank has come, for a watcher on another thread."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NOT_THE_SCRIPT = (
    "dlaunch.",
    "torch.",
    "_dlaunch_child.",
)  # the last is the runner, which wraps torch's calls


class CollectiveProgress:
    """Plain attributes and no lock, since every collective writes them. The last thread to write wins."""

    __slots__ = ("current", "entered", "on_device")

    def __init__(self) -> None:
        self.entered = 0
        self.current: str | None = None
        self.on_device = False  # a rank then waits for its collectives wherever it waits for the device


class ThreadsCall(threading.local):
    """The call that this thread is in, for its errors. `progress.current` may be another thread's."""

    name = "all_reduce"  # its fast path alone does not set this
    called_at: tuple[str, int] | None = None  # if another thread has queued the call


progress = CollectiveProgress()
threads_call = ThreadsCall()


@contextmanager
def inside(name: str) -> Iterator[None]:
    """Count and name a step that waits for other ranks. The collectives do it inline, for speed."""
    progress.entered += 1
    progress.current = name
    try:
        yield
    finally:
        progress.current = None


def snapshot() -> tuple[int, str | None]:
    """The number of collectives entered, and the name of the one in progress, if any."""
    return progress.entered, progress.current


def call_site() -> tuple[str, int]:
    """The file and line that called into dlaunch, or into torch. An asynchronous call's handle keeps it."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_SCRIPT):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
