"""A process's CPUs and memory policy. Only Linux lets it choose them."""

from __future__ import annotations

import ctypes
import errno
import os
import sys

_DEFAULT, _PREFERRED = 0, 1
# The numbers of get_mempolicy and set_mempolicy, which only libnuma wraps.
_CALLS = {"x86_64": (239, 238), "aarch64": (236, 237), "riscv64": (236, 237), "ppc64le": (260, 261)}
_WORD = 64


def cpus_of(pid: int) -> list[int]:
    """Of its main thread; 0 is the calling thread. Empty where that cannot be known."""
    if sys.platform == "linux":
        try:
            return sorted(os.sched_getaffinity(pid))
        except OSError:  # it has gone
            pass
    return []


def bind(cpus: list[int], memory_node: int | None) -> None:
    """In a process that has just been forked. Its threads, children and later programs inherit both."""
    try:
        if sys.platform == "linux":
            for thread in os.listdir("/proc/self/task"):  # a library's fork handler may have started some
                os.sched_setaffinity(int(thread), cpus)
        if memory_node is not None:
            # Only preferred: a rank that outgrows its node is slower, where it would otherwise be killed.
            mask = (ctypes.c_uint64 * (memory_node // _WORD + 1))()
            mask[-1] = 1 << memory_node % _WORD
            _call(1, _PREFERRED, ctypes.addressof(mask), len(mask) * _WORD + 1)
    except OSError as error:
        os.write(2, f"dlaunch: warning: this rank cannot be bound: {error.strerror}\n".encode())


def may_prefer_memory() -> bool:
    """Not if numactl or Slurm has set a policy, which ranks then keep. OSError if the system refuses."""
    mode = ctypes.c_int()
    _call(0, ctypes.addressof(mode), 0, 0, 0, 0)
    if mode.value == _DEFAULT:
        _call(1, _DEFAULT, 0, 0)
    return mode.value == _DEFAULT


def _call(which: int, *arguments: int) -> None:
    if not (numbers := _CALLS.get(os.uname().machine)):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, (numbers[which], *arguments))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
