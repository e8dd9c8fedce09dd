"""Every Linux-only way of handling processes that the children use."""

from __future__ import annotations

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SHM = "/dev/shm"

_libc = ctypes.CDLL(None)


def _prctl(option: int, value: int) -> None:
    _libc.prctl(option, *(ctypes.c_ulong(argument) for argument in (value, 0, 0, 0)))


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def skip_earlier_exit_handlers() -> None:
    """At exit, run the C handlers registered from now on, flush stdio, and stop there."""
    if hasattr(_libc, "on_exit"):  # glibc
        _libc.on_exit(_libc._exit, None)
        _libc["__cxa_atexit"](_libc.fflush, None, None)


def descendants() -> dict[int, int]:
    """The process group of each living process below this one, by pid."""
    children: dict[int, list[tuple[int, int, bool]]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
            # A process whose main thread has ended shows as a zombie while its other threads run.
            living = fields[0] != b"Z" or int(fields[17]) > 1
            children.setdefault(int(fields[1]), []).append((int(name), int(fields[2]), living))
        except (OSError, IndexError):
            continue
    found, parents = {}, [os.getpid()]
    while parents:
        for pid, group, living in children.pop(parents.pop(), ()):
            parents.append(pid)
            if living:
                found[pid] = group
    return found


def command_line(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return os.fsdecode(file.read()).replace("\0", " ").strip()
    except OSError:
        return ""


def remove_shared_memory(prefixes: list[str]) -> None:
    try:
        names = os.listdir(_SHM)
    except OSError:
        return
    for name in names:
        if name.startswith(tuple(prefixes)):
            try:
                os.unlink(os.path.join(_SHM, name))
            except OSError:
                continue


def open_device() -> str:
    """An accelerator's device file that this process holds open, if there is one."""
    for fd in os.listdir("/proc/self/fd"):
        try:
            path = os.readlink(f"/proc/self/fd/{fd}")
        except OSError:
            continue
        if path.startswith(("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/xpu")):
            return path
    return ""
