"""A thread in each Python rank that tells the agent where the rank is. It sleeps until it is asked."""

from __future__ import annotations

import _thread
import faulthandler
import os
import signal
import sys

from .. import channel, system
from ..after_import import after_import
from . import hidden_thread, threads, torch_progress
from .memory_access import MemoryAccess

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType

    from ..channel import Message

_DEEPEST = 100
_LIBRARIES = ("dlaunch.collectives.progress", "mpi4py.MPI", "torch.distributed", "paddle.distributed")
_FATAL = (signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS, signal.SIGILL)


class RankProbe:
    def __init__(
        self, report: Callable[[Message], None], describe: Callable[[BaseException], Message]
    ) -> None:
        self._report, self._describe = report, describe
        self._main = _thread.get_ident()
        self._pulse = system.MainThreadPulse()
        _catch_signals()
        after_import("multiprocessing.spawn", MemoryAccess(channel.MEMORY_FD).follow_spawns)
        hidden_thread.start(self._serve, takes_signals=system.DUMP_SIGNALS)

    def _serve(self, looking: _thread.LockType) -> None:
        self._report({"event": "probe", "thread": _thread.get_native_id()})
        try:
            while request := os.read(channel.CONTROL_FD, 256):
                with looking:
                    self._report(self._sample(request))
        except OSError:
            return

    def _sample(self, request: bytes) -> Message:
        ours = sys.modules.get("dlaunch.collectives.progress")
        count, collective = ours.snapshot() if ours and hasattr(ours, "snapshot") else (0, None)
        torch_count, on_device = torch_progress.entered()
        on_device |= bool(ours and count and ours.progress.on_device)
        handled = sys._current_exceptions().get(self._main)
        error = handled[1] if isinstance(handled, tuple) else handled
        moved, frame = self._pulse.has_beaten(), threads.current_frames().get(self._main)
        stack = _frames(frame)
        wait = frame and _find_wait(frame, collective, on_device, channel.WITH_PEERS in request and not moved)
        with_call = channel.WITH_CALL in request and torch_count
        return {
            "event": "sample",
            "count": count + torch_count,
            "wait": wait or {},
            "torch_call": torch_progress.unfinished_call() if with_call else None,
            "moved": moved,
            "stack": stack,
            "threads": threads.survey(self._main),
            "handling": self._describe(error) if isinstance(error, Exception) else None,
        }


def _frames(frame: FrameType | None) -> list[tuple[str, int, str]]:
    """The innermost first."""
    frames: list[tuple[str, int, str]] = []
    while frame and len(frames) < _DEEPEST:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames


def _find_wait(frame: FrameType, ours: str | None, on_device: bool, may_call_mpi: bool) -> Message | None:
    if not any(name in sys.modules for name in _LIBRARIES):
        return None
    try:
        from . import waits

        return waits.find(frame, ours, on_device=on_device, may_call_mpi=may_call_mpi)
    except Exception:  # it reads what another thread may be changing, and libraries of any version
        return None


def _catch_signals() -> None:
    """faulthandler writes stacks without the GIL and without ptrace: on a crash, and when the agent asks."""
    os.set_inheritable(channel.STACK_FD, False)
    system.prepare_signals(channel.STACK_FD)
    if not faulthandler.is_enabled():
        faulthandler.enable(channel.STACK_FD)
        sys.meta_path.insert(0, _AfterPaddle())
    os.register_at_fork(after_in_child=_leave_crashes_to_the_child)


def _leave_crashes_to_the_child() -> None:
    system.end_hold_on_bus_error()
    if faulthandler.is_enabled():
        faulthandler.enable(2)


class _AfterPaddle:
    """Paddle replaces the crash handlers early in its import. Get back in front of them; it finds nothing."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "paddle.nn" and faulthandler.is_enabled():
            with system.handlers_kept(_FATAL):
                faulthandler.disable()
            faulthandler.enable(channel.STACK_FD)
