"""Finds a process that waits inside MPI or NCCL, where nothing in it can say so.

Those libraries wait by spinning, so the main thread is interrupted a few times to see whose code it runs.
That needs Linux, and the right to trace the process.
"""

from __future__ import annotations

import ctypes
import os
import re
import struct
import time
from pathlib import Path

# The files of their code. Not libmpir, or a user's libmpi_tools.
MPI = re.compile(r"/lib(p?mpi(ch|fort|cxx|_(abi|cray|cxx|gnu|intel|mpifh|nvidia)\w*)?|open-pal)[-.][^/]*$")
TRANSPORT = re.compile(
    r"/(lib(uc[mpst]|fabric|\w+-fi\b|psm|[nr]ccl|ibverbs|rdmacm|mlx|efa|cxi|xpmem"
    r"|open-rte|pmix|event_(core|pthreads))|mca_)[^/]*$"  # Open MPI's own parts
)
SYSTEM = re.compile(r"/(libc|libpthread|librt|ld-musl)[-.][^/]*$|^\[vdso\]$")
_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_INTERRUPT = 17, 0x4206, 0x4207
_SAMPLES, _SAMPLE_PERIOD = 8, 0.004
_STACK_SEARCHED = 512

_Code = list[tuple[int, int, str]]  # where each file's code begins and ends


def spins_in_collective(pid: int) -> bool:
    try:
        code = _code(pid)
        if not any(_communicates(file) for _, _, file in code):
            return False
        inside = 0
        for _ in range(_SAMPLES):
            # An interruption could end a system call early, so one that sleeps is left alone.
            if Path(f"/proc/{pid}/syscall").read_text().startswith("running"):
                inside += _communicates(_running_file(pid, code))
            time.sleep(_SAMPLE_PERIOD)
    except (OSError, ValueError):
        return False
    return inside >= _SAMPLES * 3 / 4


def _communicates(file: str) -> bool:
    return bool(MPI.search(file) or TRANSPORT.search(file))


def _code(pid: int) -> _Code:
    code = []
    for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
        span, permissions, _, _, _, *file = line.split(maxsplit=5)
        if "x" in permissions:
            start, end = span.split("-")
            code.append((int(start, 16), int(end, 16), "".join(file)))
    return code


def _running_file(pid: int, code: _Code) -> str:
    """The C library stands for its caller: the nearest address of other code on the stack."""
    _ptrace(_PTRACE_SEIZE, pid)
    _ptrace(_PTRACE_INTERRUPT, pid)
    _, status = os.waitpid(pid, 0)
    if not os.WIFSTOPPED(status):
        return ""
    try:
        stack_pointer, counter = (
            int(word, 16) for word in Path(f"/proc/{pid}/syscall").read_text().split()[-2:]
        )
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            stack = os.pread(memory.fileno(), _STACK_SEARCHED, stack_pointer)
    finally:
        is_for_signal = status >> 16 == 0  # which must still be delivered
        _ptrace(_PTRACE_DETACH, pid, os.WSTOPSIG(status) if is_for_signal else 0)
    addresses = [counter, *struct.unpack_from(f"{len(stack) // struct.calcsize('P')}P", stack)]
    files = (file for address in addresses for start, end, file in code if start <= address < end)
    return next((file for file in files if not SYSTEM.search(file)), "")


def _ptrace(request: int, pid: int, data: int = 0) -> None:
    if ctypes.CDLL(None, use_errno=True).ptrace(*map(ctypes.c_long, (request, pid, 0, data))) != 0:
        raise OSError(ctypes.get_errno(), "ptrace")
