"""The host engine of a group that cannot use the C extension: MPI, once the ranks have agreed on the call.

MPI pairs collectives by their order alone. So each begins with the same small all-reduce, whatever the
call, and a rank that refuses a call takes part in that. A transfer that is small enough travels inside
it, and so needs no second round between the hosts.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from dlaunch.collectives.arrays.buffer import DTYPES, Buffer, address_of
from dlaunch.collectives.engines import checking
from dlaunch.collectives.engines.engine import OPS, OPS_BY_KIND, Abort, Engine
from dlaunch.collectives.engines.mpi import MPIEngine
from dlaunch.collectives.engines.mpi_reduction import MPIReduction, Values, reduction
from dlaunch.collectives.engines.mpi_requests import SCRATCH
from dlaunch.collectives.errors import CommunicationError, PeerRefused

_Reduction = tuple[int, str, str]  # elements, dtype, op

_NONE = -(2**63)
_DTYPES = list(DTYPES.values())
_NUMPY_REDUCTIONS = {
    (np.dtype(dtype.name), op): (dtype.name, reduction(dtype, op))
    for dtype in _DTYPES
    for op in OPS_BY_KIND[dtype.kind]
    if dtype.name != "bfloat16"  # which NumPy lacks
}

# After the vote comes room for data. Each word is one rank's, and the others' `_NONE` loses to any bits.
_WORD = 8
_ROOM = 1024
_NO_DATA = struct.pack("q", _NONE) * (_ROOM // _WORD)


class _Vote(NamedTuple):
    """The ranks learn each field's maximum."""

    key: int = _NONE
    minus_key: int = _NONE
    refused_by: int = _NONE  # a rank that refuses an asynchronous call
    # Of an asynchronous all-reduce, which is posted before the ranks have agreed on it.
    elements: int = _NONE
    dtype: int = _NONE
    op: int = _NONE

    def packed(self) -> bytes:
        return _VOTE.pack(*self) + _NO_DATA


_VOTE = struct.Struct(f"{len(_Vote._fields)}q")


@functools.lru_cache(maxsize=1024)
def _vote_for(kind: str, reduced: _Reduction | None, root: int | None, *lengths: int) -> bytes:
    # Not by repr, which tells NumPy's strings and integers from the Python ones that they equal.
    terms = (reduced[0], reduced[1], OPS.index(reduced[2])) if reduced else ()
    key = checking.key_of(" ".join(map(str, (kind, *terms, root, *lengths))))
    return _Vote(key, -key).packed()


class AgreeingEngine(Engine):
    def __init__(self, mpi: MPIEngine, job_rank: int) -> None:
        self._mpi, self._job_rank, self._requests = mpi, job_rank, mpi.requests
        self.name, self.errors, self.rank, self.size = mpi.name, mpi.errors, mpi.rank, mpi.size
        self._share = _ROOM // self.size // _WORD * _WORD  # each rank's room in an all-reduce

    def agree(self, key: int, text: str) -> None:
        if not self._is_unanimous(bytearray(_Vote(key, -key).packed())):
            raise checking.disagreement(self._mpi, text, self._job_rank)

    def barrier(self) -> None:
        self._agree_on("barrier")

    def try_all_reduce(self, x: Values, out: Values, op: str) -> bool:
        known = _NUMPY_REDUCTIONS.get((x.dtype, op))
        if not (known and x.size and out.flags.carray and out.dtype == x.dtype and out.shape == x.shape):
            return False
        name, how = known
        if x.size * how.wire.itemsize <= self._share:
            self._small_all_reduce((x.size, name, op), how, x.ravel(), out.ravel())
            return True
        transfer = self._mpi.prepare_all_reduce(x, out, how)
        if transfer:
            self._agree_on("all_reduce", (x.size, name, op))
            transfer()
        return transfer is not None

    def all_reduce(self, send: Buffer, recv: Buffer, op: str) -> None:
        call, how = (send.count, send.dtype.name, op), reduction(send.dtype, op)
        if 0 < send.count * how.wire.itemsize <= self._share:
            self._small_all_reduce(call, how, send.view(), recv.view())
        else:
            self._agree_on("all_reduce", call)
            self._mpi.all_reduce(send, recv, op)

    def _small_all_reduce(self, call: _Reduction, how: MPIReduction, values: Values, result: Values) -> None:
        tally = self._agree_on(
            "all_reduce", call, None, (), how.encode(values).tobytes(), self.rank * self._share
        )
        strides = self._share, how.wire.itemsize
        how.fold(np.ndarray((self.size, result.size), how.wire, tally, _VOTE.size, strides), result)

    def reduce(self, send: Buffer, recv: Buffer | None, op: str, root: int) -> None:
        self._agree_on("reduce", (send.count, send.dtype.name, op), root)
        self._mpi.reduce(send, recv, op, root)

    def reduce_scatter(self, send: Buffer, recv: Buffer, op: str, counts: Sequence[int]) -> None:
        self._agree_on("reduce_scatter", (send.count, send.dtype.name, op), lengths=counts)
        self._mpi.reduce_scatter(send, recv, op, counts)

    def broadcast(self, send: Buffer | None, recv: Buffer, root: int) -> None:
        if recv.nbytes <= _ROOM:
            _unload(self._agree_on("broadcast", None, root, [recv.nbytes], _bytes_of(send)), recv)
        else:
            self._agree_on("broadcast", root=root, lengths=[recv.nbytes])
            self._mpi.broadcast(send, recv, root)

    def all_gather(self, send: Buffer, recv: Buffer, counts: Sequence[int]) -> None:
        lengths = [count * recv.dtype.itemsize for count in counts]
        if recv.nbytes <= _ROOM and not any(length % _WORD for length in lengths):
            offset = sum(lengths[: self.rank])
            _unload(self._agree_on("all_gather", None, None, lengths, _bytes_of(send), offset), recv)
        else:
            self._agree_on("all_gather", lengths=lengths)
            self._mpi.all_gather(send, recv, counts)

    def exchange(self, sends: Mapping[int, Buffer], recvs: Mapping[int, Buffer]) -> None:
        self._agree_on("exchange")
        self._mpi.exchange(sends, recvs)

    def start_all_reduce(self, send: Buffer, recv: Buffer, op: str) -> Callable[[], None]:
        call = send.count, _DTYPES.index(send.dtype), OPS.index(op)
        key = checking.key_of(" ".join(map(str, call)))
        own = _Vote(key, -key, _NONE, *call)
        tally = bytearray(own.packed())
        voting = self._requests.start(self._mpi.comm.Iallreduce, [_counting(tally)], SCRATCH)
        finish = self._mpi.start_all_reduce(send, recv, op)

        def wait() -> None:
            self._requests.wait(voting)
            vote = _Vote(*_VOTE.unpack_from(tally))
            if vote._replace(refused_by=_NONE) != own:
                raise self._unmatched(f"rank {self.rank} has {send.count} of {send.dtype.name} and op='{op}'")
            finish()
            if vote.refused_by != _NONE:
                raise PeerRefused(
                    f"rank {vote.refused_by} refused this all_reduce, and its own error says why; "
                    "`out` holds no result"
                )

        return wait

    def refuse_async(self, key: int, text: str) -> None:
        tally = bytearray(_Vote(refused_by=self.rank).packed())
        self._requests.run(self._mpi.comm.Iallreduce, *_counting(tally), memory=SCRATCH)
        vote = _Vote(*_VOTE.unpack_from(tally))
        if vote.key == _NONE:
            return
        if vote.key != -vote.minus_key or vote.elements == _NONE:
            raise self._unmatched(f"rank {self.rank} refuses it")
        # The peers have posted theirs, and MPI cannot take that back.
        dtype = _DTYPES[vote.dtype]
        zeros = np.zeros(vote.elements, dtype.storage)
        buffer = Buffer(address_of(zeros), zeros.size, dtype, zeros)
        self._mpi.start_all_reduce(buffer, buffer, OPS[vote.op])()

    def send(self, buffer: Buffer, peer: int) -> None:
        self._mpi.send(buffer, peer)

    def recv(self, buffer: Buffer, peer: int) -> None:
        self._mpi.recv(buffer, peer)

    def await_message(self, peer: int) -> None:
        self._mpi.await_message(peer)

    def abort(self, abort: Abort) -> None:
        self._mpi.abort(abort)

    def aborted(self) -> Abort | None:
        return self._mpi.aborted()

    def close(self) -> None:
        self._mpi.close()

    def _agree_on(
        self,
        kind: str,
        reduced: _Reduction | None = None,
        root: int | None = None,
        lengths: Sequence[int] = (),
        data: bytes = b"",
        offset: int = 0,
    ) -> bytearray:
        """The vote, followed by every rank's `data` at its `offset`."""
        tally, start = bytearray(_vote_for(kind, reduced, root, *lengths)), _VOTE.size + offset
        tally[start : start + len(data)] = data
        if not self._is_unanimous(tally):
            raise checking.disagreement(self._mpi, checking.current_call(reduced, root), self._job_rank)
        return tally

    def _is_unanimous(self, tally: bytearray) -> bool:
        own = tally[: _VOTE.size]
        self._requests.run(self._mpi.comm.Iallreduce, *_counting(tally), memory=SCRATCH)
        if tally.startswith(own):
            return True
        vote = _Vote(*_VOTE.unpack_from(tally))
        if vote.elements != _NONE or vote.refused_by != _NONE:
            raise self._unmatched(f"rank {self.rank} is in a blocking call")
        return False

    def _unmatched(self, detail: str) -> CommunicationError:
        self.abort(Abort(self.rank, self._mpi.device_calls))
        return CommunicationError(
            f"the ranks disagree on an all_reduce with async_op: {detail}. That leaves this communicator's "
            "ranks out of step; close it and make another. --check-collectives shows each rank's call"
        )


def _counting(tally: bytearray) -> tuple[object, ...]:
    return MPI.IN_PLACE, (tally, MPI.INT64_T), MPI.MAX


def _bytes_of(buffer: Buffer | None) -> bytes:
    return ctypes.string_at(buffer.address, buffer.nbytes) if buffer and buffer.count else b""


def _unload(tally: bytearray, recv: Buffer) -> None:
    if recv.count:
        ctypes.memmove(recv.address, bytes(tally[_VOTE.size :]), recv.nbytes)
