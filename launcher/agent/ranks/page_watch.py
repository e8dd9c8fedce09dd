"""Tells from outside which code a process runs, and whether it moves data, by the pages that it touches.

Linux marks a page as referenced when it is used, and lets the process's user clear and read those marks. That
needs no ptrace, and stops nothing. A rank that spins in one MPI call touches only MPI's code and the same few
pages of data. One that makes many calls runs its own code between them, and a transfer reaches new pages
or, on a slow link, keeps its socket's queue changing.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

from dlaunch.launcher.agent.ranks.native_calls import MPI, SYSTEM, TRANSPORT

# What /proc/PID/clear_refs takes. The last also flushes the TLB, or a hot page would not be marked again.
_ALL_PAGES, _FILE_PAGES, _FLUSH = "1", "3", "4"
# A wait that polls from Python wanders through malloc's free lists: by 700 kB/s with torch loaded.
_NOISE_KB, _NOISE_KB_PER_SECOND = 128, 4096
_MAPPING = re.compile(r"^\S+-\S+ (\S+) \S+ \S+ \S+ *(.*)\n(?:.*\n)*?Referenced: +(\d+)", re.MULTILINE)
_RUNTIME = re.compile(r"/(ld|lib(m|z|dl|stdc\+\+|gcc_s|gfortran|crypto))[-.][^/]*$")
# Open MPI loads these to survey the host. Any process that uses one of them marks its pages.
_LOADED_BY_MPI = re.compile(
    r"/(hwloc_|pmix_mca_|lib(mca_common|hwloc|nl-|munge|udev|pciaccess|OpenCL|X[A-Za-z1]+\.|xcb|xml2|icu|lzma"
    r"|bsd\.|md\.|ltdl))[^/]*$"
)


class _Reading(NamedTuple):
    at: float
    referenced: int  # kB
    io: object  # the sockets' queues, and the count of pages read from disk


class PageWatch:
    """Its methods block, and are called every second or so while their answer matters."""

    def __init__(self, pid: int) -> None:
        self._rank_pid = self._pid = pid
        self._cleared_at: float | None = None  # all marks
        self._last: _Reading | None = None  # since then
        self._quiet_since = 0.0
        self._cpu_ticks = 0

    def quiet_for(self, now: float, since: float) -> float:
        """How long a call that began at `since` has reached no new memory. If that is unknown, its age."""
        try:
            if self._cleared_at is None or self._cleared_at < since:
                return self._begin(now, _ALL_PAGES)
            return self._note(now, self._read()[0], _ALL_PAGES)
        except OSError:
            return now - since

    def in_one_mpi_call(self, now: float) -> float | None:
        """How long a program that has no probe has spun in MPI and moved no data, if it does so now."""
        try:
            ticks, self._cpu_ticks = self._cpu_ticks, sum(map(int, self._stat()[11:13]))
            referenced, code = self._read()
            others = [path for path in code if not MPI.search(path)]
            if ticks == self._cpu_ticks or others == code or not all(map(_is_beneath_mpi, others)):
                self._cleared_at = None
                self._follow_mpi()
                self._clear(_FILE_PAGES)  # the cheap one, for a program at work
            elif self._cleared_at is None:
                return self._begin(now, _ALL_PAGES, _FLUSH)
            else:
                return self._note(now, referenced, _ALL_PAGES, _FLUSH)
        except OSError:
            self._pid, self._cleared_at = self._rank_pid, None
        return None

    def _begin(self, now: float, *clearings: str) -> float:
        self._clear(*clearings)
        self._cleared_at, self._last = now, None
        return 0.0

    def _note(self, now: float, referenced: int, *clearings: str) -> float:
        last, io = self._last, (_tcp_queues(self._pid), self._stat()[9])
        self._last = _Reading(now, referenced, io)
        if last is None:
            self._quiet_since = now
        elif io != last.io or referenced > last.referenced + _NOISE_KB + _NOISE_KB_PER_SECOND * (
            now - last.at
        ):
            return self._begin(now, *clearings)
        return now - self._quiet_since

    def _follow_mpi(self) -> None:
        """The rank may be a shell script that runs the MPI program."""
        import psutil

        with contextlib.suppress(psutil.Error):
            if not _has_mpi(self._pid):
                family = [child.pid for child in psutil.Process(self._rank_pid).children(recursive=True)]
                self._pid = next(filter(_has_mpi, family), self._rank_pid)

    def _clear(self, *clearings: str) -> None:
        with open(f"/proc/{self._pid}/clear_refs", "w") as file:
            for clearing in clearings:
                os.write(file.fileno(), clearing.encode())

    def _read(self) -> tuple[int, list[str]]:
        """The referenced kB of data, and the files whose code has run. Others' use marks a file too."""
        mappings = _MAPPING.findall(_proc(self._pid, "smaps"))
        code = [path for rights, path, size in mappings if "x" in rights and int(size)]
        return sum(int(size) for rights, _, size in mappings if "w" in rights), code

    def _stat(self) -> list[str]:
        """The main thread's, from its state on."""
        return _proc(self._pid, f"task/{self._pid}/stat").rpartition(")")[2].split()


def _tcp_queues(pid: int) -> dict[str, str]:
    """How much each of its sockets has yet to deliver, where that is anything."""
    files, rows = set(), []
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            files.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    for table in ("net/tcp", "net/tcp6"):
        with contextlib.suppress(FileNotFoundError):
            rows += [line.split() for line in _proc(pid, table).splitlines()[1:]]
    unsent = {row[9]: row[4].partition(":")[0] for row in rows if f"socket:[{row[9]}]" in files}
    return {inode: size for inode, size in unsent.items() if int(size, 16)}


def _is_beneath_mpi(file: str) -> bool:
    return any(pattern.search(file) for pattern in (TRANSPORT, SYSTEM, _RUNTIME, _LOADED_BY_MPI))


def _has_mpi(pid: int) -> bool:
    return any(map(MPI.search, _proc(pid, "maps").splitlines()))


def _proc(pid: int, name: str) -> str:
    with open(f"/proc/{pid}/{name}", errors="replace") as file:
        return file.read()
