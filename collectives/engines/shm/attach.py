"""Finds out which of a group's ranks share a host, and gives each host's ranks their memory.

If any member cannot have it, the whole group stays on MPI.
"""

from __future__ import annotations

import mmap
import os
import struct
import sys
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from mpi4py import MPI

from dlaunch.collectives.engines.engine import Engine
from dlaunch.collectives.engines.mpi import MPIEngine
from dlaunch.collectives.engines.shm import capacity

if TYPE_CHECKING:
    from dlaunch.collectives.engines.shm.engine import Memory

_MASK_BYTES = 492
# It divides a page, so a full file system takes all of a mark or none.
_MARK = struct.Struct(f"=3iq{_MASK_BYTES}s")
_UNABLE = -1


class _Mark(NamedTuple):
    """What a rank appends to the group's file. Ranks share a host if they see one another's marks.

    Host names and boot ids can mislead.
    """

    rank: int
    pid: int
    memfd: int  # for when /dev/shm is short of room, as Docker's is
    free_bytes: int
    cores: bytes  # a mask of those that it may run on


def try_shared_memory(mpi: MPIEngine, name: str, job_rank: int) -> tuple[Engine | None, list[int]]:
    """The engine, if all can have it, and then each member's host. All call this.

    `name` is a file's, new and not to be guessed.
    """
    engine, fd, marks = None, -1, []
    is_able = sys.platform == "linux" and not capacity.extension_problem()
    with ExitStack() as undo:
        if is_able:
            with suppress(OSError):
                fd = _leave_mark(mpi.rank, name, undo)
        mpi.comm.Barrier()
        if fd >= 0:
            data = os.pread(fd, os.fstat(fd).st_size, 0)
            marks = sorted(map(_Mark._make, _MARK.iter_unpack(data)))
        leaders = np.empty(mpi.size, np.int32)
        leaders[mpi.rank] = marks[0].rank if marks else mpi.rank if is_able else _UNABLE
        mpi.comm.Allgather(MPI.IN_PLACE, leaders)
        if _UNABLE in leaders:
            return None, []
        numbers: dict[int, int] = {}
        hosts = [numbers.setdefault(leader, len(numbers)) for leader in leaders.tolist()]
        with suppress(OSError):
            engine = _attach(mpi, job_rank, hosts, marks, fd, name, undo)
        all_attached = np.array([engine is not None], np.uint8)
        mpi.comm.Allreduce(MPI.IN_PLACE, all_attached, MPI.BAND)
    return engine if all_attached[0] else None, hosts


def without_sharing(mpi: MPIEngine, job_rank: int) -> Engine | None:
    """For members that are known to have the extension, and a host each."""
    from dlaunch.collectives.engines.shm.engine import Memory

    return _engine(mpi, job_rank, Memory(), list(range(mpi.size)))


def _leave_mark(rank: int, name: str, undo: ExitStack) -> int:
    if sys.platform != "linux":  # for the type checker: the extension builds nowhere else
        raise NotImplementedError
    path, memfd = os.path.join(capacity.FOLDER, name), -1
    fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    undo.callback(os.close, fd)
    undo.callback(_remove, path)  # the memory then lasts just as long as the ranks
    with suppress(OSError, AttributeError):  # a Python built on an old glibc lacks it
        memfd = os.memfd_create(name)
        undo.callback(os.close, memfd)
    cores = sum(1 << core for core in os.sched_getaffinity(0) if core < 8 * _MASK_BYTES)
    mask = cores.to_bytes(_MASK_BYTES, "little")
    os.write(fd, _MARK.pack(*_Mark(rank, os.getpid(), memfd, capacity.free_bytes(), mask)))
    return fd


def _attach(
    mpi: MPIEngine, job_rank: int, hosts: list[int], marks: list[_Mark], fd: int, name: str, undo: ExitStack
) -> Engine | None:
    from dlaunch.collectives.engines.shm import native
    from dlaunch.collectives.engines.shm.engine import Memory

    if sys.platform != "linux":
        raise NotImplementedError
    if (size := len(marks)) <= 1:
        return _engine(mpi, job_rank, Memory(), hosts)
    if size > native.MAX_RANKS:
        return None
    offsets = [native.offset(place, capacity.BUFFER_BYTES) for place in range(size + 1)]
    offsets.append(offsets[-1] + any(hosts) * native.HOST_BUFFERS * capacity.BUFFER_BYTES)
    if min(mark.free_bytes for mark in marks) < offsets[-1] + capacity.LEFT_FREE:
        fd = _open_memfd(marks[0], name)
        undo.callback(os.close, fd)
    start = -(-size * _MARK.size // mmap.PAGESIZE) * mmap.PAGESIZE
    rank = [mark.rank for mark in marks].index(mpi.rank)
    # A page that is missing later would be a SIGBUS. Taking its own also puts them near the rank.
    for part in (rank, size) if rank == 0 and any(hosts) else (rank,):
        os.posix_fallocate(fd, start + offsets[part], offsets[part + 1] - offsets[part])
    os.ftruncate(fd, start + offsets[-1])
    cores = running_at_once([int.from_bytes(mark.cores, "little") for mark in marks])
    return _engine(mpi, job_rank, Memory(fd, start, rank, size, cores), hosts)


def running_at_once(masks: list[int]) -> int:
    """How many ranks with these affinities get a core each. One's spare cores are no use to the others."""
    taken = 0
    for mask in sorted(masks, key=int.bit_count):
        free = mask & ~taken
        taken |= free & -free
    return taken.bit_count()


def _open_memfd(owner: _Mark, name: str) -> int:
    path = f"/proc/{owner.pid}/fd/{owner.memfd}"
    if not os.readlink(path).startswith(f"/memfd:{name}"):
        raise ProcessLookupError("the owner is in another pid namespace")
    return os.open(path, os.O_RDWR)


def _engine(mpi: MPIEngine, job_rank: int, memory: Memory, hosts: list[int]) -> Engine | None:
    from dlaunch.collectives.engines.shm import native
    from dlaunch.collectives.engines.shm.engine import ShmEngine
    from dlaunch.collectives.engines.shm.two_level import TwoLevelEngine

    if not any(hosts):
        return ShmEngine(mpi, job_rank, memory)
    if max(hosts) >= native.max_hosts(capacity.BUFFER_BYTES):
        return None
    return TwoLevelEngine(mpi, job_rank, memory, hosts)


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
