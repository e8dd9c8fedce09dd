"""Evidence that a process died for lack of memory."""

from __future__ import annotations

import os
import re
import time

from dlaunch.collectives.environment import read_kernel_file
from dlaunch.launcher import cgroups, formatting

# A large process takes this long, at most, from the kernel's kill to its exit.
_RECENT = 30.0
_UNLIMITED = 1 << 60
# MPICH over UCX takes this much for each rank as it starts, and crashes if it cannot.
_MPI_SHARE = 5 << 20
_ENLARGE_SHM = "`docker run --shm-size`, an emptyDir with `medium: Memory`, or `mount -o remount,size=...`"


class OomWatch:
    """The kernel counts its out-of-memory kills for each control group."""

    def __init__(self) -> None:
        self._folders = list(cgroups.folders("memory"))
        self._kills = self._count()
        self._last_kill = -_RECENT

    def refresh(self) -> None:
        kills, self._kills = self._kills, self._count()
        if (self._kills or 0) > (kills or 0):
            self._last_kill = time.monotonic()

    def evidence(self) -> str | None:
        """Empty unless the kernel has just killed a process of our group; None if it has no count here."""
        self.refresh()
        if self._kills is None:
            return None
        if time.monotonic() - self._last_kill >= _RECENT:
            return ""
        limit, folder = memory_limit()
        peak = _number(folder or self._folders[0], "memory.peak", "memory.max_usage_in_bytes")
        used = f"peak {formatting.size(peak)}" if peak else "peak unknown"
        if limit:
            return f"{used} against a limit of {formatting.size(limit)}"
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return f"{used} on a machine with {formatting.size(total)}"

    def _count(self) -> int | None:
        for folder in self._folders:
            text = read_kernel_file(folder, "memory.events") or read_kernel_file(folder, "memory.oom_control")
            if match := re.search(r"^oom_kill (\d+)", text, re.MULTILINE):
                return int(match[1])
        return None


def memory_limit() -> tuple[int | None, str]:
    """The tightest limit on our control group, and the folder that sets it."""
    limits = [
        (_number(folder, "memory.max", "memory.limit_in_bytes"), folder)
        for folder in cgroups.folders("memory")
    ]
    return min(((limit, folder) for limit, folder in limits if 0 < limit < _UNLIMITED), default=(None, ""))


def room() -> int:
    """The bytes that may still be used, on this machine and within our control group's limit."""
    import psutil

    free, (limit, folder) = psutil.virtual_memory().available, memory_limit()
    if limit is None:
        return free
    # The group's count includes cached files, which the kernel drops when it must.
    cached = re.findall(
        r"^(?:total_)?(?:in)?active_file (\d+)", read_kernel_file(folder, "memory.stat"), re.M
    )
    used = _number(folder, "memory.current", "memory.usage_in_bytes") - sum(map(int, cached[-2:]))
    return max(0, min(free, limit - used))


def _number(folder: str, *names: str) -> int:
    return next((int(text) for name in names if (text := read_kernel_file(folder, name)).isdigit()), 0)


def full_shared_memory() -> str:
    """What to do about /dev/shm, if it is full."""
    size, free = _shared_memory()
    if not size or free * 100 > size:
        return ""
    return f"/dev/shm is full (it holds {formatting.size(size)}). Enlarge it: {_ENLARGE_SHM}."


def too_small_for_mpi(nproc: int) -> str:
    """What to do about /dev/shm, if MPI lacks room there. A rank that crashes for that frees what it took."""
    size, free = _shared_memory()
    if not size or (size >= nproc * _MPI_SHARE and free >= 2 * _MPI_SHARE):
        return ""
    return (
        f"/dev/shm is too small or too full (it holds {formatting.size(size)}): MPI needs about "
        f"{formatting.size(nproc * _MPI_SHARE)} there to start {formatting.count(nproc, 'rank')}, "
        f"and crashes without. Enlarge it: {_ENLARGE_SHM}."
    )


def _shared_memory() -> tuple[int, int]:
    """Its size and its free bytes; 0 if it has no limit."""
    try:
        status = os.statvfs("/dev/shm")
    except OSError:
        return 0, 0
    return status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize
