"""Picks how to handle processes on this platform: each name here has a Linux version and a portable one."""

from __future__ import annotations

import contextlib
import ctypes
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

if sys.platform == "linux":
    from . import linux as _ours
else:
    from . import portable as _ours

IS_LINUX = sys.platform == "linux"

# Supervising
GUARDIAN_FLAGS = _ours.GUARDIAN_FLAGS
Family = _ours.Family
die_with = _ours.die_with
remove_shared_memory = _ours.remove_shared_memory
anonymous_file = _ours.anonymous_file

# Looking at a process
command_line = _ours.command_line
argument_area = _ours.argument_area
start_time = _ours.start_time
has_ended = _ours.has_ended
namespace = _ours.namespace
is_stopped = _ours.is_stopped
is_thread_running = _ours.is_thread_running
handles = _ours.handles
ignores = _ours.ignores

# Stacks and progress
DUMP_SIGNALS = _ours.DUMP_SIGNALS
prepare_signals = _ours.prepare_signals
ask_for_dump = _ours.ask_for_dump
end_hold_on_bus_error = _ours.end_hold_on_bus_error
MainThreadPulse = _ours.MainThreadPulse


@contextlib.contextmanager
def handlers_kept(signals: Sequence[int]) -> Iterator[None]:
    sigaction = ctypes.CDLL(None).sigaction
    saved = {signum: ctypes.create_string_buffer(256) for signum in signals}  # room for any struct sigaction
    for signum, action in saved.items():
        sigaction(signum, None, action)
    yield
    for signum, action in saved.items():
        sigaction(signum, action, None)
