"""What `ps` shows of this process, written over its arguments. Python has its own copy of them.

The setproctitle package may be missing from the ranks' interpreter. It also writes over the environment, by
which the agent finds the job's processes.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys

from . import system
from .after_import import after_import

_LONGEST_NAME = 32  # so that it fits where the path of boot.py was

_START, _SIZE = system.argument_area()
_ORIGINAL = ctypes.string_at(_START, _SIZE).split(b"\0")[:-1]


def show_rank(program: list[str]) -> None:
    """The first word has both the script and the rank, since nvidia-smi shows no other."""
    if not _SIZE:
        return
    script = program[1] if program[0] == "-m" else os.path.basename(program[0])
    rank, python = os.environ["RANK"], os.path.basename(sys.executable)
    words = [f"{script[-_LONGEST_NAME:]} rank {rank}: {python}", *program]
    show(words)
    # For `top`, which has 15 bytes. `pkill python` must still find it, and /proc/PID/stat stay easy to parse.
    stem = "".join(each if each.isascii() and each.isalnum() else "_" for each in script.removesuffix(".py"))
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write(f"python:{rank}:{stem}")
    if "setproctitle" not in sys.modules:
        after_import("setproctitle", lambda: None, before=lambda: _show_in_original_shape(rank, program))


def show(words: list[str]) -> None:
    if _SIZE:
        _write(b"\0".join(map(os.fsencode, words)))
        # The C library's messages begin with this, which pointed into the first word.
        ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_short_name").value = _START


def _show_in_original_shape(rank: str, program: list[str]) -> None:
    """setproctitle does nothing unless it finds the first word, and the number of words, as they were."""
    room = _SIZE - len(_ORIGINAL[0]) - len(_ORIGINAL)
    _write(_ORIGINAL[0] + b"\0" + os.fsencode(f"{' '.join(program)} (rank {rank})")[:room].ljust(room))


def _write(data: bytes) -> None:
    ctypes.memmove(_START, data[: _SIZE - 1].ljust(_SIZE, b"\0"), _SIZE)
