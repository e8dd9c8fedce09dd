"""Gives a group shared memory if every member can have it, and otherwise leaves it on MPI."""

from __future__ import annotations

import mmap
import os
import sys
from contextlib import ExitStack, suppress

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from dlaunch.collectives.engines.engine import Engine
from dlaunch.collectives.engines.mpi import MPIEngine
from dlaunch.collectives.engines.shm import capacity

_MAX_CORES = 4096


def try_shared_memory(mpi: MPIEngine, name: str, job_rank: int) -> tuple[Engine | None, list[int]]:
    """The engine, if all can have it, and the members that see this rank's /dev/shm. All call this.

    `name` is a file's, new and not to be guessed.
    """
    path, possible = os.path.join(capacity.FOLDER, name), _is_possible(mpi.size)
    marked, engine, seen = False, None, []
    with ExitStack() as undo:
        # Ranks share a machine if they see one another's marks. Host names and boot ids can mislead.
        with suppress(OSError):
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            undo.callback(os.close, fd)
            undo.callback(_remove, path)  # the memory then lasts just as long as the ranks
            marked = os.pwrite(fd, b"\1", mpi.rank) == 1
        cores = _count_cores(mpi)  # it is also the barrier after which the marks are there
        if marked:
            seen = [rank for rank, mark in enumerate(os.pread(fd, mpi.size, 0)) if mark]
        if possible and len(seen) == mpi.size:
            with suppress(OSError):
                engine = _attach(mpi, fd, job_rank, cores)
        all_attached = _reduced(mpi, np.array([engine is not None], np.uint8), MPI.BAND)[0]
    return engine if all_attached else None, seen


def _is_possible(size: int) -> bool:
    if capacity.extension_problem():
        return False
    from dlaunch.collectives.engines.shm import native

    return size <= native.MAX_RANKS and capacity.has_space(size)


def _count_cores(engine: MPIEngine) -> int:
    """Those that any member may run on."""
    usable = np.zeros(_MAX_CORES, np.uint8)
    usable[[core for core in getattr(os, "sched_getaffinity", lambda _: ())(0) if core < _MAX_CORES]] = 1
    return int(np.unpackbits(_reduced(engine, np.packbits(usable), MPI.BOR)).sum())


def _reduced(engine: MPIEngine, values: NDArray[np.uint8], op: MPI.Op) -> NDArray[np.uint8]:
    engine.comm.Allreduce(MPI.IN_PLACE, values, op)
    return values


def _attach(engine: MPIEngine, fd: int, job_rank: int, cores: int) -> Engine:
    from dlaunch.collectives.engines.shm.engine import ShmEngine
    from dlaunch.collectives.engines.shm.native import offset

    marks, rank, size = mmap.PAGESIZE, engine.rank, engine.size
    start, stop, end = (marks + offset(place, capacity.BUFFER_BYTES) for place in (rank, rank + 1, size))
    if sys.platform == "linux":  # always, since the extension builds nowhere else
        # A page that is missing later would be a SIGBUS. Taking its own also puts them near the rank.
        os.posix_fallocate(fd, start, stop - start)
    os.ftruncate(fd, end)
    return ShmEngine(engine, fd, marks, job_rank, oversubscribed=size > cores)


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
