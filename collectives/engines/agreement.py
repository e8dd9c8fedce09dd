"""The host engine of a group without shared memory: MPI, once the ranks have agreed on the call.

MPI pairs collectives by their order alone. So each begins with the same small all-reduce, whatever the
call, and a rank that refuses a call takes part in that.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from dlaunch.collectives.arrays.buffer import DTYPES, Buffer, address_of
from dlaunch.collectives.engines import checking
from dlaunch.collectives.engines.engine import OPS, Abort, Engine
from dlaunch.collectives.engines.mpi import MPIEngine
from dlaunch.collectives.engines.mpi_reduction import Values
from dlaunch.collectives.errors import CommunicationError, PeerRefused

_NONE = -(2**63)
_DTYPES = list(DTYPES.values())


class _Vote(NamedTuple):
    """The ranks learn each field's maximum."""

    key: int = _NONE
    minus_key: int = _NONE
    refused_by: int = _NONE  # a rank that refuses an asynchronous call
    # Of an asynchronous all-reduce, which is posted before the ranks have agreed on it.
    elements: int = _NONE
    dtype: int = _NONE
    op: int = _NONE


_VOTE = struct.Struct(f"{len(_Vote._fields)}q")


@functools.lru_cache(maxsize=1024)
def _vote_for(*call: object) -> bytes:
    key = checking.key_of(repr(call))
    return _VOTE.pack(*_Vote(key, -key))


class AgreeingEngine(Engine):
    def __init__(self, mpi: MPIEngine, job_rank: int) -> None:
        self._mpi, self._job_rank, self._requests = mpi, job_rank, mpi.requests
        self.name, self.errors, self.rank, self.size = mpi.name, mpi.errors, mpi.rank, mpi.size

    def agree(self, key: int, text: str) -> None:
        if not self._is_unanimous(_VOTE.pack(*_Vote(key, -key))):
            raise checking.disagreement(self._mpi, text, self._job_rank)

    def barrier(self) -> None:
        self._agree_on("barrier")

    def try_all_reduce(self, x: Values, out: Values, op: str) -> bool:
        transfer = self._mpi.prepare_all_reduce(x, out, op)
        if transfer:
            self._agree_on("all_reduce", (x.size, _name_of(x.dtype), op))
            transfer()
        return transfer is not None

    def all_reduce(self, send: Buffer, recv: Buffer, op: str) -> None:
        self._agree_on("all_reduce", (send.count, send.dtype.name, op))
        self._mpi.all_reduce(send, recv, op)

    def reduce(self, send: Buffer, recv: Buffer | None, op: str, root: int) -> None:
        self._agree_on("reduce", (send.count, send.dtype.name, op), root)
        self._mpi.reduce(send, recv, op, root)

    def reduce_scatter(self, send: Buffer, recv: Buffer, op: str, counts: Sequence[int]) -> None:
        self._agree_on("reduce_scatter", (send.count, send.dtype.name, op), lengths=counts)
        self._mpi.reduce_scatter(send, recv, op, counts)

    def broadcast(self, send: Buffer | None, recv: Buffer, root: int) -> None:
        self._agree_on("broadcast", root=root, lengths=[recv.nbytes])
        self._mpi.broadcast(send, recv, root)

    def all_gather(self, send: Buffer, recv: Buffer, counts: Sequence[int]) -> None:
        self._agree_on("all_gather", lengths=[count * recv.dtype.itemsize for count in counts])
        self._mpi.all_gather(send, recv, counts)

    def exchange(self, sends: Mapping[int, Buffer], recvs: Mapping[int, Buffer]) -> None:
        self._agree_on("exchange")
        self._mpi.exchange(sends, recvs)

    def start_all_reduce(self, send: Buffer, recv: Buffer, op: str) -> Callable[[], None]:
        call = send.count, _DTYPES.index(send.dtype), OPS.index(op)
        key = checking.key_of(repr(call))
        own = _Vote(key, -key, _NONE, *call)
        tally = bytearray(_VOTE.pack(*own))
        voting = self._requests.start(self._mpi.comm.Iallreduce, [_counting(tally)])
        finish = self._mpi.start_all_reduce(send, recv, op)

        def wait() -> None:
            self._requests.wait(voting)
            vote = _Vote(*_VOTE.unpack(tally))
            if vote._replace(refused_by=_NONE) != own:
                raise self._unmatched(f"rank {self.rank} has {send.count} of {send.dtype.name} and op='{op}'")
            finish()
            if vote.refused_by != _NONE:
                raise PeerRefused(
                    f"rank {vote.refused_by} refused this all_reduce, and its own error says why; "
                    "`out` holds no result"
                )

        return wait

    def refuse_async(self) -> None:
        tally = bytearray(_VOTE.pack(*_Vote(refused_by=self.rank)))
        self._requests.run(self._mpi.comm.Iallreduce, *_counting(tally))
        vote = _Vote(*_VOTE.unpack(tally))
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
        reduction: tuple[int, str, str] | None = None,
        root: int | None = None,
        lengths: Sequence[int] = (),
    ) -> None:
        if not self._is_unanimous(_vote_for(kind, reduction, root, *lengths)):
            raise checking.disagreement(self._mpi, checking.current_call(reduction, root), self._job_rank)

    def _is_unanimous(self, own: bytes) -> bool:
        tally = bytearray(own)
        self._requests.run(self._mpi.comm.Iallreduce, *_counting(tally))
        if tally == own:
            return True
        vote = _Vote(*_VOTE.unpack(tally))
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


@functools.cache  # NumPy takes microseconds to work out a name
def _name_of(dtype: np.dtype[np.generic]) -> str:
    return dtype.name
