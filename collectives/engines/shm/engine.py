"""The host engine of a group on one host. What it does not run itself goes by MPI."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NoReturn

import numpy as np

from dlaunch.collectives.arrays.buffer import DTYPES, Buffer
from dlaunch.collectives.engines import checking
from dlaunch.collectives.engines.agreement import AgreeingEngine
from dlaunch.collectives.engines.engine import OPS, Abort, Engine
from dlaunch.collectives.engines.mpi import MPIEngine, make_progress
from dlaunch.collectives.engines.shm import native
from dlaunch.collectives.engines.shm.capacity import BUFFER_BYTES
from dlaunch.collectives.errors import ALREADY_IN_A_CALL, UsageError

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
        self._mpi, self._job_rank = mpi, job_rank
        self._asynchronous = AgreeingEngine(mpi, job_rank)
        self.name, self.errors, self.rank, self.size = mpi.name, mpi.errors, mpi.rank, mpi.size
        # Neither refers to this engine: the collector cannot see a cycle through the segment.
        idle, raise_error = partial(make_progress, mpi.comm), partial(_raise_error, mpi, job_rank)
        self._segment = native.Segment(
            fd, start, self.rank, self.size, BUFFER_BYTES, oversubscribed, _FAST_PATHS, idle, raise_error
        )
        self.try_all_reduce = self._segment.try_all_reduce  # type: ignore[method-assign]

    def agree(self, key: int, text: str) -> None:
        if not self._segment.agree(native.KEY, 0, 0, key):
            raise checking.disagreement(self._mpi, text, self._job_rank)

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
        return self._asynchronous.start_all_reduce(send, recv, op)

    def refuse_async(self) -> None:
        self._asynchronous.refuse_async()

    def send(self, buffer: Buffer, peer: int) -> None:
        self._mpi.send(buffer, peer)

    def recv(self, buffer: Buffer, peer: int) -> None:
        self._mpi.recv(buffer, peer)

    def await_message(self, peer: int) -> None:
        self._mpi.await_message(peer)

    def abort(self, abort: Abort) -> None:
        self._segment.abort(abort.rank + self.size * abort.timed_out)
        self._mpi.abort(abort)

    def aborted(self) -> Abort | None:
        """The segment may know before MPI's notice has come. A wait that a handler ends marks only it."""
        mark = self._segment.aborted_by()
        return self._mpi.aborted() or (_abort_of(self._mpi, mark) if mark >= 0 else None)

    def close(self) -> None:
        if aborted := self.aborted():
            self._mpi.abort(aborted)
        del self._segment, self.try_all_reduce
        self._mpi.close()


def _abort_of(mpi: MPIEngine, mark: int) -> Abort:
    """The segment holds one number: the rank, plus the group's size after a timeout."""
    return Abort(mark % mpi.size, mpi.device_calls, mark >= mpi.size)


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
        raise UsageError(ALREADY_IN_A_CALL)
    if outcome == native.ABORTED:
        raise _abort_of(mpi, aborted_by).error()
    reduction = None
    if kind in (native.ALL_REDUCE, native.REDUCE_SCATTER, native.REDUCE):
        dtype, op = _REDUCTIONS[number]
        reduction = nbytes // DTYPES[dtype].itemsize, dtype, op
    text = checking.current_call(reduction, root if kind in (native.BROADCAST, native.REDUCE) else None)
    raise checking.disagreement(mpi, text, job_rank)
