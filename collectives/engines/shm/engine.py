"""The host engine of a group on one host. Messages between two ranks go by MPI."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np
from mpi4py import MPI

from dlaunch.collectives.arrays.buffer import DTYPES, Buffer
from dlaunch.collectives.engines import checking
from dlaunch.collectives.engines.agreement import AgreeingEngine
from dlaunch.collectives.engines.call_queue import CallQueue, QueuedCall
from dlaunch.collectives.engines.engine import OPS, Abort, Engine
from dlaunch.collectives.engines.mpi import MPIEngine, allows_threads, make_progress
from dlaunch.collectives.engines.shm import capacity, native
from dlaunch.collectives.errors import ALREADY_IN_A_CALL, UsageError

_REDUCTIONS = native.reductions()
_NUMBERS = {reduction: number for number, reduction in enumerate(_REDUCTIONS)}
_FAST_PATHS = {
    op: {
        np.dtype(name): number for (name, its), number in _NUMBERS.items() if its == op and name != "bfloat16"
    }
    for op in OPS
}


class Memory(NamedTuple):
    """What the ranks of one host share, and this rank's place among them."""

    fd: int = -1  # for a rank that is alone
    start: int = 0
    rank: int = 0
    size: int = 1
    cores: int = 1  # how many of them can run at once


class ShmEngine(Engine):
    """Collectives run in the order of their calls, so a blocking one waits for the asynchronous ones."""

    shares_memory = True
    transport = "shared memory"

    def __init__(
        self, mpi: MPIEngine, job_rank: int, memory: Memory, network: tuple[object, ...] | None = None
    ) -> None:
        self._mpi, self._job_rank = mpi, job_rank
        self.name, self.errors, self.rank, self.size = mpi.name, mpi.errors, mpi.rank, mpi.size
        self._queue = CallQueue()
        self._last_queued: QueuedCall | None = None
        self._without_threads = None if allows_threads() else AgreeingEngine(mpi, job_rank)
        # Neither refers to this engine: the collector cannot see a cycle through the segment.
        idle, raise_error = partial(_idle, mpi), partial(_raise_error, mpi, job_rank, self._queue)
        fd, start, rank, size, cores = memory
        self._segment = native.Segment(
            fd,
            start,
            rank,
            size,
            capacity.BUFFER_BYTES,
            cores,
            _FAST_PATHS,
            idle,
            raise_error,
            network,
        )
        self.try_all_reduce = self._segment.try_all_reduce  # type: ignore[method-assign]

    def _in_turn(self) -> native.Segment:
        if self._last_queued:
            self._last_queued.join()
            self._last_queued, self._segment.has_queue = None, False
        return self._segment

    def agree(self, key: int, text: str) -> None:
        if not self._in_turn().agree(native.KEY, key):
            raise checking.disagreement(self._mpi, text, self._job_rank)

    def barrier(self) -> None:
        self._in_turn().agree(native.BARRIER)

    def all_reduce(self, send: Buffer, recv: Buffer, op: str) -> None:
        _all_reduce(self._in_turn(), send, recv, op)

    def reduce_scatter(self, send: Buffer, recv: Buffer, op: str, counts: Sequence[int]) -> None:
        dtype = send.dtype
        self._in_turn().reduce_scatter(
            send.address, recv.address, counts, dtype.itemsize, _NUMBERS[dtype.name, op]
        )

    def all_gather(self, send: Buffer, recv: Buffer, counts: Sequence[int]) -> None:
        self._in_turn().all_gather(send.address, recv.address, counts, recv.dtype.itemsize)

    def broadcast(self, send: Buffer | None, recv: Buffer, root: int) -> None:
        self._in_turn().broadcast(send.address if send else 0, recv.address, recv.nbytes, root)

    def exchange(self, sends: Mapping[int, Buffer], recvs: Mapping[int, Buffer]) -> None:
        self._exchange_among(range(self.size), sends, recvs)

    def _exchange_among(
        self, ranks: Sequence[int], sends: Mapping[int, Buffer], recvs: Mapping[int, Buffer]
    ) -> None:
        self._in_turn().exchange(_spans(ranks, sends), _spans(ranks, recvs))

    def reduce(self, send: Buffer, recv: Buffer | None, op: str, root: int) -> None:
        number = _NUMBERS[send.dtype.name, op]
        self._in_turn().reduce(send.address, recv.address if recv else 0, send.nbytes, number, root)

    def start_all_reduce(self, send: Buffer, recv: Buffer, op: str) -> Callable[[], None]:
        if self._without_threads:
            return self._without_threads.start_all_reduce(send, recv, op)
        self._segment.has_queue = True
        call = partial(_all_reduce, self._segment, send, recv, op)
        self._last_queued = self._queue.put(call, checking.Origin.here(self._mpi))
        return self._last_queued.wait

    def refuse_async(self, key: int, text: str) -> None:
        (self._without_threads.refuse_async if self._without_threads else self.agree)(key, text)

    def send(self, buffer: Buffer, peer: int) -> None:
        self._mpi.send(buffer, peer)

    def recv(self, buffer: Buffer, peer: int) -> None:
        self._mpi.recv(buffer, peer)

    def await_message(self, peer: int) -> None:
        self._mpi.await_message(peer)

    def abort(self, abort: Abort) -> None:
        # The mark last: it ends another thread's wait, whose next call must not overtake the notices.
        self._mpi.abort(abort, tell_all=abort.rank == self.rank)
        self._segment.abort(_mark_of(self._mpi, abort))
        self._queue.await_running()  # or it could still be inside MPI when MPI ends

    def aborted(self) -> Abort | None:
        """The segment may know before MPI's notice has come. A wait that a handler ends marks only it."""
        mark = self._segment.aborted_by()
        return self._mpi.aborted() or (_abort_of(self._mpi, mark) if mark >= 0 else None)

    def close(self) -> None:
        if aborted := self.aborted():
            self.abort(aborted)
        self._queue.close()
        del self._segment, self.try_all_reduce
        self._mpi.close()


def _all_reduce(segment: native.Segment, send: Buffer, recv: Buffer, op: str) -> None:
    segment.all_reduce(send.address, recv.address, send.nbytes, _NUMBERS[send.dtype.name, op])


def _spans(ranks: Sequence[int], buffers: Mapping[int, Buffer]) -> list[tuple[int, int]]:
    return [(each.address, each.nbytes) if each else (0, 0) for each in map(buffers.get, ranks)]


def _idle(mpi: MPIEngine, segment: native.Segment) -> bool:
    if aborted := mpi.aborted():  # perhaps on another host
        segment.abort(_mark_of(mpi, aborted))
    return make_progress(mpi.comm)


def _mark_of(mpi: MPIEngine, abort: Abort) -> int:
    """The segment holds one number: the rank, plus the group's size after a timeout."""
    return abort.rank + mpi.size * abort.timed_out


def _abort_of(mpi: MPIEngine, mark: int) -> Abort:
    return Abort(mark % mpi.size, mpi.device_calls, mark >= mpi.size)


def _raise_error(
    mpi: MPIEngine,
    job_rank: int,
    queue: CallQueue,
    outcome: int,
    cause: int,
    kind: int,
    number: int,
    root: int,
    nbytes: int,
) -> NoReturn:
    if outcome == native.BUSY:
        raise UsageError(ALREADY_IN_A_CALL)
    if outcome == native.ABORTED:
        raise _abort_of(mpi, cause).error()
    if outcome == native.FAILED:
        raise MPI.Exception(cause)
    reduction = None
    if kind in (native.ALL_REDUCE, native.REDUCE_SCATTER, native.REDUCE):
        dtype, op = _REDUCTIONS[number]
        reduction = nbytes // DTYPES[dtype].itemsize, dtype, op
    origin, has_root = queue.origin or checking.Origin.here(mpi), kind in (native.BROADCAST, native.REDUCE)
    text = checking.current_call(reduction, root if has_root else None, origin.name)
    raise checking.disagreement(mpi, text, job_rank, origin)
