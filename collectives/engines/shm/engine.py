"""The host engine of a group on one host. What it does not run itself goes by MPI."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NoReturn

import numpy as np

from dlaunch.collectives.arrays.buffer import DTYPES, Buffer
from dlaunch.collectives.engines import checking
from dlaunch.collectives.engines.engine import OPS, Engine
from dlaunch.collectives.engines.mpi import MPIEngine, make_progress
from dlaunch.collectives.engines.shm import native
from dlaunch.collectives.engines.shm.capacity import BUFFER_BYTES
from dlaunch.collectives.errors import CommunicationError, UsageError
from dlaunch.collectives.progress import progress

_REDUCTIONS = native.reductions()
_NUMBERS = {reduction: number for number, reduction in enumerate(_REDUCTIONS)}
_FAST_PATHS = {
    op: {
        np.dtype(name): number for (name, its), number in _NUMBERS.items() if its == op and name != "bfloat16"
    }
    for op in OPS
}


class ShmEngine(Engine):
    shares_memory = True

    def __init__(self, mpi: MPIEngine, fd: int, start: int, job_rank: int, *, oversubscribed: bool) -> None:
        self._mpi = mpi
        self.name, self.errors, self.rank, self.size = mpi.name, mpi.errors, mpi.rank, mpi.size
        # Neither refers to this engine: the collector cannot see a cycle through the segment.
        idle, raise_error = partial(make_progress, mpi.comm), partial(_raise_error, mpi, job_rank)
        self._segment = native.Segment(
            fd, start, self.rank, self.size, BUFFER_BYTES, oversubscribed, _FAST_PATHS, idle, raise_error
        )
        self.try_all_reduce = self._segment.try_all_reduce  # type: ignore[method-assign]

    def barrier(self) -> None:
        self._segment.agree(native.BARRIER)

    def all_reduce(self, send: Buffer, recv: Buffer, op: str) -> None:
        self._segment.all_reduce(send.address, recv.address, send.nbytes, _NUMBERS[send.dtype.name, op])

    def reduce_scatter(self, send: Buffer, recv: Buffer, op: str, counts: Sequence[int]) -> None:
        dtype = send.dtype
        self._segment.reduce_scatter(
            send.address, recv.address, counts, dtype.itemsize, _NUMBERS[dtype.name, op]
        )

    def all_gather(self, send: Buffer, recv: Buffer, counts: Sequence[int]) -> None:
        self._segment.all_gather(send.address, recv.address, counts, recv.dtype.itemsize)

    def broadcast(self, send: Buffer | None, recv: Buffer, root: int) -> None:
        self._segment.broadcast(send.address if send else 0, recv.address, recv.nbytes, root)

    # These two agree first. A rank that went straight into MPI could not be told that the others have not.

    def reduce(self, send: Buffer, recv: Buffer | None, op: str, root: int) -> None:
        self._segment.agree(native.REDUCE, _NUMBERS[send.dtype.name, op], root, send.nbytes)
        self._mpi.reduce(send, recv, op, root)

    def exchange(self, sends: Mapping[int, Buffer], recvs: Mapping[int, Buffer]) -> None:
        self._segment.agree(native.EXCHANGE)
        self._mpi.exchange(sends, recvs)

    def start_all_reduce(self, send: Buffer, recv: Buffer, op: str) -> Callable[[], None]:
        return self._mpi.start_all_reduce(send, recv, op)

    def send(self, buffer: Buffer, peer: int) -> None:
        self._mpi.send(buffer, peer)

    def recv(self, buffer: Buffer, peer: int) -> None:
        self._mpi.recv(buffer, peer)

    def close(self) -> None:
        del self._segment, self.try_all_reduce
        self._mpi.close()


def _raise_error(
    mpi: MPIEngine,
    job_rank: int,
    outcome: int,
    aborted_by: int,
    kind: int,
    number: int,
    root: int,
    nbytes: int,
) -> NoReturn:
    if outcome == native.BUSY:
        raise UsageError(
            "this communicator is already in a call, on another thread or under this signal handler; "
            "give each thread a group of its own, and have a handler only set a flag"
        )
    if outcome == native.ABORTED:
        raise CommunicationError(
            f"rank {aborted_by} was interrupted in a collective, so this communicator's ranks are out of "
            "step; close it and make another"
        )
    terms = [f"root={root}"] if kind in (native.BROADCAST, native.REDUCE) else []
    if kind in (native.ALL_REDUCE, native.REDUCE_SCATTER, native.REDUCE):
        dtype, op = _REDUCTIONS[number]
        terms[:0] = [f"{nbytes // DTYPES[dtype].itemsize} of {dtype}", f"op='{op}'"]
    # All ranks have seen the same disagreement, so all are here.
    checking.compare(mpi, f"{progress.current}({', '.join(terms)})", job_rank)
    raise UsageError(f"the ranks disagree on {progress.current}: their arrays differ in shape")
