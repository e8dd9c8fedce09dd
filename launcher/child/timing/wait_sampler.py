"""Estimates a rank's waiting where no call can be timed: on devices, and in methods of mpi4py bound early.

A device runs collectives in the background, so the host waits wherever it next needs a result. It cannot tell
its own device's work from the wait for other ranks, and both count as waiting.
"""

from __future__ import annotations

import _thread
import os
import resource
import sys
from time import monotonic, sleep

from ..probe import hidden_thread, threads, torch_progress, waits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType

    from .clocks import StepClock

_PERIOD = 0.025
_MOST_PLACES = 4096


def start_if_needed(clock: StepClock) -> WaitSampler | None:
    ours = getattr(sys.modules.get("dlaunch.collectives.progress"), "progress", None)
    paddle = os.environ.get("PADDLE_DISTRI_BACKEND", "") if "paddle.distributed" in sys.modules else ""
    on_device = torch_progress.entered()[1] or bool(ours and ours.on_device) or "ccl" in paddle
    is_needed = on_device or ("mpi4py.MPI" in sys.modules and not clock.has_waited)
    return WaitSampler(clock, on_device) if is_needed and os.environ.get("WORLD_SIZE") != "1" else None


class WaitSampler:
    """It follows the thread that makes it."""

    def __init__(self, clock: StepClock, on_device: bool) -> None:
        self.period, self.on_device = _PERIOD, on_device
        self._clock, self._thread = clock, _thread.get_ident()
        self._places: dict[tuple[CodeType, int], bool] = {}
        hidden_thread.start(self._run)

    def _run(self, looking: _thread.LockType) -> None:
        threads.WATCHERS.add(_thread.get_ident())
        spread, before = os.getpid(), monotonic()
        while True:
            spread = (spread * 1103515245 + 12345) % 2**31  # not `random`, whose state is the script's
            sleeps = _sleeps()
            sleep(_PERIOD * (0.5 + spread / 2**31))
            # If this thread then slept for the GIL, the script was running Python. It is found in its next
            # wait only because that is where it lets go.
            had_gil_at_once = _sleeps() - sleeps <= 1
            now = monotonic()
            self.period, before = 0.98 * self.period + 0.02 * min(now - before, 4 * _PERIOD), now
            with looking:
                if had_gil_at_once and self._is_wait(sys._current_frames().get(self._thread)):
                    self._clock.sampled += self.period

    def _is_wait(self, frame: FrameType | None) -> bool:
        if frame is None:
            return False
        frame = caller = threads.past_timers(frame)
        # A DataLoader and a handle wait at the same line of the standard library.
        while waits.is_stdlib(caller) and caller.f_back:
            caller = caller.f_back
        place = caller.f_code, caller.f_lasti
        if place not in self._places:
            if len(self._places) >= _MOST_PLACES:
                self._places.clear()
            ours = getattr(sys.modules.get("dlaunch.collectives.progress"), "progress", None)
            try:
                found = waits.find(frame, ours and ours.current, on_device=self.on_device, may_call_mpi=False)
            except Exception:  # it reads what another thread may be changing, and libraries of any version
                return False
            self._places[place] = bool(found)
        return self._places[place]


def _sleeps() -> int:
    """How often this thread has given up its core. Only Linux tells."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if hasattr(resource, "RUSAGE_THREAD") else 0
