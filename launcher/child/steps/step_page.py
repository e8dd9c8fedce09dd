"""A rank's step count, in memory that it shares with its agent.

Writing takes no system call, and the agent can read it when the rank holds the GIL, is stopped or has died.
"""

from __future__ import annotations

import ctypes
import os

from .. import channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import MutableSequence

SOURCES = ("", "collectives", "optimizer", "state")  # a later one takes over from an earlier one

# The page is an array of doubles. Times are the host's monotonic clock.
(
    MARK,
    SOURCE,  # an index into SOURCES
    REVISION,  # rises whenever the count begins anew
    RESUMED,  # how many steps were finished before this process's first, or UNKNOWN
    FINISHED,  # by this process
    FIRST_AT,  # when the first of them finished
    LAST_AT,
    DUE_SINCE,  # from when the next step is awaited, or 0
    WEIGHTS,  # a digest of some of them before the first step, or 0
    HAS_DRIFTED,  # the optimizer's own count has not risen with every step
    SAVES,  # from here on, the last two checkpoints: FINISHED at the time, and a digest of the weights
) = range(11)
FIELDS = SAVES + 4
UNKNOWN = -1
_MARK = float.fromhex("0x1.d1a57e95p+40")
_READ_WRITE, _SHARED = 3, 1

Page = ctypes.c_double * FIELDS


def blank() -> bytes:
    return bytes(Page(_MARK))


def read(fd: int) -> list[float]:
    return list(Page.from_buffer_copy(os.pread(fd, ctypes.sizeof(Page), 0).ljust(ctypes.sizeof(Page), b"\0")))


def private() -> MutableSequence[float]:
    return [0.0] * FIELDS


def claim() -> MutableSequence[float]:
    """The agent's page, if this process has inherited it. Otherwise one that nobody reads."""
    try:
        if read(channel.STEPS_FD)[MARK] != _MARK:
            return private()
    except OSError:
        return private()
    mmap = ctypes.CDLL(None).mmap  # Python's own would keep a descriptor open, among the script's
    mmap.restype, mmap.argtypes = (
        ctypes.c_ssize_t,
        [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long],
    )
    address = mmap(0, ctypes.sizeof(Page), _READ_WRITE, _SHARED, channel.STEPS_FD, 0)
    os.close(channel.STEPS_FD)
    return private() if address == -1 else Page.from_address(address)  # type: ignore[return-value]
