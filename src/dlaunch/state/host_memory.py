"""Fast copies into a commit, and few page faults after a restore."""

from __future__ import annotations

import ctypes
import mmap
import sys

try:
    from dlaunch.state.streaming import copy as copy_out
except ImportError:  # installed without a compiler
    copy_out = ctypes.memmove

__all__ = ["advise_huge_pages", "copy_out", "keep_freed_memory"]

_LARGE = 4 << 20  # from where NumPy does the same for its arrays
_LARGEST_IN_HEAP = 31 << 20  # just under glibc's limit
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


def advise_huge_pages(address: int, size: int) -> None:
    """For new memory that is about to be filled, where page faults cost more than the copy."""
    if sys.platform == "linux" and size >= _LARGE:
        before = address % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(address - before), ctypes.c_size_t(before + size), mmap.MADV_HUGEPAGE)


def keep_freed_memory() -> None:
    """In a fresh run an optimizer's state is made after the gradients, and holds the top of the heap.

    Restored, it does not, so glibc would give back each step's memory and fault it in again. Freeing one
    large block raises its threshold for that, unless the user has set one.
    """
    _libc.free(ctypes.c_void_p(_libc.malloc(_LARGEST_IN_HEAP)))
