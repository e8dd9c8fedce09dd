"""What a rank's threads are doing, which decides how long it is left alone after a failure."""

from __future__ import annotations

import _thread
import os
import sys

from ..files import OUR_FOLDER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from ..channel import Message

_STDLIB = os.path.dirname(os.__file__)
_THREAD_WAITS = tuple(
    os.path.join(_STDLIB, name) for name in ("threading.py", "queue.py", "concurrent/futures/thread.py")
)
_COLLECTIVES = (
    "/torch/distributed/distributed_c10d.py",
    "/paddle/distributed/communication/",
    "/mpi4py/futures/",  # its threads poll for their peers
    "/dlaunch/torch/",
    os.path.join(OUR_FOLDER.rsplit(os.sep, 3)[0], "collectives", ""),
)
_AWAITS_A_CALL = "_next_queued_call"  # a communicator's thread, between asynchronous calls
# Their saves need every rank to the end.
_CHECKPOINTS = ("/torch/distributed/checkpoint/", "/paddle/distributed/checkpoint/", "/orbax/checkpoint/")
_TIMERS = os.path.join(OUR_FOLDER, "timing", "")

WATCHERS: set[int] = set()  # threads of the runner's, beside the probe


def past_timers(frame: FrameType) -> FrameType:
    """The caller of a call that the step timer has wrapped. Any other frame is returned as it is."""
    while frame.f_code.co_filename.startswith(_TIMERS) and frame.f_back:
        frame = frame.f_back
    return frame


def current_frames() -> dict[int, FrameType]:
    """Of the other threads, as they would be if the rank were not watched."""
    frames = sys._current_frames()
    # This frame would hold itself, and so keep the script's dead locals until the next collection.
    del frames[_thread.get_ident()]
    return {ident: past_timers(frame) for ident, frame in frames.items() if ident not in WATCHERS}


def survey(main: int) -> Message:
    """Of all threads but the caller's."""
    frames = current_frames()
    main_files = _files(frames.pop(main, None))
    started = getattr(sys.modules.get("threading"), "enumerate", lambda: ())()
    awaited = {thread.ident for thread in started if not thread.daemon}
    doing = {
        ident: "idle" if frame.f_code.co_name == _AWAITS_A_CALL else activity(frame.f_code.co_filename)
        for ident, frame in frames.items()
    }
    is_over = all(file in _THREAD_WAITS for file in main_files)
    return {
        "main": "over" if is_over else activity(main_files[0]),
        "non_daemons": sorted({what for ident, what in doing.items() if ident in awaited}),
        "daemons": sorted({what for ident, what in doing.items() if ident not in awaited}),
        "saving": is_saving(),
        "has_own": not all(map(_is_ours, frames.values())),
    }


def activity(innermost_file: str) -> str:
    if innermost_file in _THREAD_WAITS:
        return "idle"
    return "collective" if any(part in innermost_file for part in _COLLECTIVES) else "working"


def _is_ours(frame: FrameType | None) -> bool:
    """Did dlaunch start this thread, and not the script or a library?"""
    module = ""
    while frame:
        if frame.f_globals.get("__name__") != "threading":
            module = str(frame.f_globals.get("__name__"))
        frame = frame.f_back
    return module.startswith("dlaunch.")


def is_saving() -> bool:
    """Is some thread writing a checkpoint together with the other ranks?"""
    files = {file for frame in sys._current_frames().values() for file in _files(frame)}
    return any(part in file for file in files for part in _CHECKPOINTS)


def _files(frame: FrameType | None) -> list[str]:
    """The innermost first."""
    files = []
    while frame:
        files.append(frame.f_code.co_filename)
        frame = frame.f_back
    return files
