"""The host engine, on mpi4py. Importing this module starts MPI."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from dlaunch.collectives.arrays.buffer import DTYPES, Buffer
from dlaunch.collectives.engines.engine import OPS_BY_KIND, Engine, copy_on_host
from dlaunch.collectives.engines.mpi_reduction import MPIReduction, Values, reduction
from dlaunch.collectives.errors import CommunicationError

# Before MPI 4 a count is an int, and later libraries still trip over 2 GiB. More goes in several calls.
MAX_CALL_BYTES = 1 << 30

_POINT_TO_POINT_TAG, _EXCHANGE_TAG, _FIRST_GROUP_TAG = range(3)
_LEAST_TAG_BOUND = 32767  # every MPI allows this much

_REDUCTIONS = {
    (np.dtype(dtype.name), op): reduction(dtype, op)
    for dtype in DTYPES.values()
    for op in OPS_BY_KIND[dtype.kind]
    if dtype.name != "bfloat16"  # which NumPy lacks
}
_DIRECT = {key: (how.datatype, how.op) for key, how in _REDUCTIONS.items() if how.direct}
# Asynchronous all-reduces that nobody waits for yet. MPI forbids two threads to use one request.
_pending: dict[int, list[MPI.Request]] = {}
_pending_lock = threading.RLock()  # a signal handler may wait while its thread holds this


class MPIEngine(Engine):
    name = "mpi"
    errors = (MPI.Exception,)

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm
        self.rank = comm.Get_rank()
        self.size = comm.Get_size()

    def subgroup(self, ranks: Sequence[int], group_id: bytes) -> MPIEngine:
        """Called by the members alone. The id keeps groups apart that form at the same time."""
        tag = _FIRST_GROUP_TAG + int.from_bytes(group_id, "big") % (_LEAST_TAG_BOUND - _FIRST_GROUP_TAG)
        everyone = self.comm.Get_group()
        members = everyone.Incl(ranks)
        try:
            return MPIEngine(self.comm.Create_group(members, tag))
        except MPI.Exception as error:
            raise CommunicationError(
                f"MPI cannot make another communicator; close() those no longer needed. It says: {error}"
            ) from None
        finally:
            members.Free()
            everyone.Free()

    def barrier(self) -> None:
        self.comm.Barrier()

    def try_all_reduce(self, x: Values, out: Values, op: str) -> bool:
        dtype = x.dtype
        fast_path = _DIRECT.get((dtype, op))
        if fast_path is None:
            return self._try_recoded(x, out, op)
        if not 0 < x.nbytes <= MAX_CALL_BYTES or not out.flags.carray:
            return False
        datatype, mpi_op = fast_path
        if x is out:
            self.comm.Allreduce(MPI.IN_PLACE, (out, datatype), mpi_op)
        else:
            flags = x.flags
            if not (flags.c_contiguous and flags.aligned) or out.dtype != dtype or out.shape != x.shape:
                return False
            if not (flags.owndata and out.base is None) and np.may_share_memory(x, out):
                return False
            self.comm.Allreduce((x, datatype), (out, datatype), mpi_op)
        if op == "avg":
            out /= self.size
        return True

    def _try_recoded(self, x: Values, out: Values, op: str) -> bool:
        """MPI sees only copies here, so `x` may have any layout, and may overlap `out`."""
        how = _REDUCTIONS.get((x.dtype, op))
        if how is None or not 0 < x.size * how.wire.itemsize <= MAX_CALL_BYTES:
            return False
        if not out.flags.carray or out.dtype != x.dtype or out.shape != x.shape:
            return False
        wire = how.encode(x.ravel())
        self.comm.Allreduce(MPI.IN_PLACE, (wire, how.datatype), how.op)
        how.decode(wire, out.ravel(), self.size)
        return True

    def all_reduce(self, send: Buffer, recv: Buffer, op: str) -> None:
        how = reduction(send.dtype, op)
        for source, target, result in _stages(how, send, recv):
            self.comm.Allreduce(source, (target, how.datatype), how.op)
            how.decode(target, result, self.size)

    def start_all_reduce(self, send: Buffer, recv: Buffer, op: str) -> Callable[[], None]:
        how = reduction(send.dtype, op)
        stages = list(_stages(how, send, recv))
        requests = [self.comm.Iallreduce(source, (into, how.datatype), how.op) for source, into, _ in stages]
        _pending[id(requests)] = requests

        def wait() -> None:
            with _pending_lock:
                _pending.pop(id(requests), None)
            MPI.Request.Waitall(requests)
            for _, target, result in stages:
                how.decode(target, result, self.size)

        return wait

    def reduce(self, send: Buffer, recv: Buffer | None, op: str, root: int) -> None:
        how = reduction(send.dtype, op)
        if recv is None:
            for piece in _pieces(send.view(), how.wire.itemsize):
                self.comm.Reduce((how.encode(piece), how.datatype), None, how.op, root)
            return
        for source, target, result in _stages(how, send, recv):
            if source is MPI.IN_PLACE:  # MPICH can crash on it at a root other than 0
                source = (target.copy(), how.datatype)
            self.comm.Reduce(source, (target, how.datatype), how.op, root)
            how.decode(target, result, self.size)

    def reduce_scatter(self, send: Buffer, recv: Buffer, op: str, counts: Sequence[int]) -> None:
        how = reduction(send.dtype, op)
        if not 0 < send.count * how.wire.itemsize <= MAX_CALL_BYTES:
            super().reduce_scatter(send, recv, op, counts)
            return
        result = recv.view()
        target = how.target(result)
        self.comm.Reduce_scatter(
            (how.encode(send.view()), how.datatype), (target, how.datatype), counts, how.op
        )
        how.decode(target, result, self.size)

    def broadcast(self, send: Buffer | None, recv: Buffer, root: int) -> None:
        for piece in _byte_pieces(recv if send is None else send):
            self.comm.Bcast(piece, root)
        copy_on_host(send, recv)

    def all_gather(self, send: Buffer, recv: Buffer, counts: Sequence[int]) -> None:
        if not 0 < recv.nbytes <= MAX_CALL_BYTES:
            super().all_gather(send, recv, counts)
        elif min(counts) == max(counts):
            self.comm.Allgather(_bytes(send), _bytes(recv))
        else:
            self.comm.Allgatherv(_bytes(send), (_bytes(recv), [n * recv.dtype.itemsize for n in counts]))

    def exchange(self, sends: Mapping[int, Buffer], recvs: Mapping[int, Buffer]) -> None:
        requests = [
            start(piece, peer, _EXCHANGE_TAG)
            for start, buffers in ((self.comm.Irecv, recvs), (self.comm.Isend, sends))
            for peer, buffer in buffers.items()
            if peer != self.rank
            for piece in _byte_pieces(buffer)
        ]
        copy_on_host(sends.get(self.rank), recvs.get(self.rank))
        MPI.Request.Waitall(requests)

    def send(self, buffer: Buffer, peer: int) -> None:
        for piece in _byte_pieces(buffer):
            self.comm.Send(piece, peer, _POINT_TO_POINT_TAG)

    def recv(self, buffer: Buffer, peer: int) -> None:
        for piece in _byte_pieces(buffer):
            self.comm.Recv(piece, peer, _POINT_TO_POINT_TAG)

    def close(self) -> None:
        if not MPI.Is_finalized():
            self.comm.Free()


def make_progress(comm: MPI.Intracomm) -> bool:
    """For a rank that waits elsewhere: MPI moves data only inside its calls, and a peer may need ours.

    Says whether work of ours is still under way.
    """
    comm.Iprobe()
    with _pending_lock:
        return any(not request.Get_status() for requests in [*_pending.values()] for request in requests)


def world_engine() -> MPIEngine:
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise CommunicationError(
            "MPI is not running; call dlaunch.init() between MPI.Init() and MPI.Finalize()"
        )
    return MPIEngine(MPI.COMM_WORLD)


def library_version() -> str:
    return " ".join(MPI.Get_library_version().strip("\0").partition("\n")[0].split())


def _bytes(buffer: Buffer) -> MPI.buffer:
    return MPI.buffer.fromaddress(buffer.address, buffer.nbytes)


def _byte_pieces(buffer: Buffer) -> list[MPI.buffer]:
    whole = _bytes(buffer)
    if 0 < len(whole) <= MAX_CALL_BYTES:
        return [whole]
    return [whole[start : start + MAX_CALL_BYTES] for start in range(0, len(whole), MAX_CALL_BYTES)]


def _pieces(values: Values, wire_itemsize: int) -> list[Values]:
    step = MAX_CALL_BYTES // wire_itemsize
    return [values[start : start + step] for start in range(0, values.size, step)]


def _stages(how: MPIReduction, send: Buffer, recv: Buffer) -> Iterator[tuple[Any, Values, Values]]:
    """For each call of a reduction: MPI's source, its destination, and the part of `recv` that this fills."""
    size = how.wire.itemsize
    for values, result in zip(_pieces(send.view(), size), _pieces(recv.view(), size), strict=True):
        in_place = how.direct and send.address == recv.address
        yield MPI.IN_PLACE if in_place else (how.encode(values), how.datatype), how.target(result), result
