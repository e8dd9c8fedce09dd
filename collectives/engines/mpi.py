"""Transfers by mpi4py, for the host engines, which first agree on each. Importing this starts MPI."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

from dlaunch.collectives.arrays.buffer import Buffer
from dlaunch.collectives.engines.engine import Abort, Engine, copy_on_host
from dlaunch.collectives.engines.mpi_reduction import MPIReduction, Values, reduction
from dlaunch.collectives.engines.mpi_requests import Requests
from dlaunch.collectives.errors import CommunicationError

# Before MPI 4 a count is an int, and later libraries still trip over 2 GiB. More goes in several calls.
MAX_CALL_BYTES = 1 << 30

# 0 is for aborts. The leaders of two-level collectives have those from theirs up to the free ones.
_EXCHANGE_TAG, FIRST_LEADER_TAG, FIRST_FREE_TAG = 1, 2, 10
_LEAST_TAG_BOUND = 32767  # every MPI allows this much

# Asynchronous all-reduces that nobody waits for yet. MPI forbids two threads to use one request.
_pending: dict[int, list[MPI.Request]] = {}
_pending_lock = threading.RLock()  # a signal handler may wait while its thread holds this
_last_epoch = 0


class MPIEngine(Engine):
    name = "mpi"
    errors = (MPI.Exception,)

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm
        self.rank = comm.Get_rank()
        self.size = comm.Get_size()
        self.requests = Requests(comm)
        self.device_calls = 0  # the group's collectives that were queued on devices, with no agreement
        self._message_tag = FIRST_FREE_TAG
        self._closing = threading.RLock()
        self._threads_allowed = allows_threads()

    def begin_epoch(self) -> None:
        """For a new communicator, on all members. MPI may have given it the context of a freed one.

        What was sent there and never received would match here. So messages are tagged with an epoch that is
        later than that of any group that a member has had.
        """
        global _last_epoch
        self.requests.discard_messages()
        epoch = np.array([_last_epoch + 1], np.int64)
        self.comm.Allreduce(MPI.IN_PLACE, epoch, MPI.MAX)
        self.requests.epoch = int(epoch[0])
        _last_epoch = max(_last_epoch, self.requests.epoch)
        tags = (MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or _LEAST_TAG_BOUND) - FIRST_FREE_TAG
        self._message_tag = FIRST_FREE_TAG + self.requests.epoch % tags

    def subgroup(self, ranks: Sequence[int], group_id: bytes) -> MPIEngine:
        """Called by the members alone. The id keeps groups apart that form at the same time."""
        tag = FIRST_FREE_TAG + int.from_bytes(group_id, "big") % (_LEAST_TAG_BOUND - FIRST_FREE_TAG)
        everyone = self.comm.Get_group()
        members = everyone.Incl(ranks)
        try:
            made = MPIEngine(self.comm.Create_group(members, tag))
        except MPI.Exception as error:
            raise CommunicationError(
                f"MPI cannot make another communicator; close() those no longer needed. It says: {error}"
            ) from None
        finally:
            members.Free()
            everyone.Free()
        made.begin_epoch()
        return made

    def barrier(self) -> None:
        self.requests.run(self.comm.Ibarrier)

    def prepare_all_reduce(self, x: Values, out: Values, how: MPIReduction) -> Callable[[], None] | None:
        """The transfer of `try_all_reduce` into a contiguous `out` like `x`, if the arrays qualify."""
        if x.size * how.wire.itemsize > MAX_CALL_BYTES:
            return None
        source: object = MPI.IN_PLACE
        if how.direct and x is not out:
            flags = x.flags
            if not (flags.c_contiguous and flags.aligned):
                return None
            if not (flags.owndata and out.base is None) and np.may_share_memory(x, out):
                return None
            source = x, how.datatype

        def transfer() -> None:
            # Of a recoded array MPI sees only a copy, so `x` may have any layout, and may overlap `out`.
            result = out.ravel()
            wire = result if how.direct else how.encode(x.ravel())
            self.requests.run(self.comm.Iallreduce, source, (wire, how.datatype), how.op)
            how.decode(wire, result, self.size)

        return transfer

    def all_reduce(self, send: Buffer, recv: Buffer, op: str) -> None:
        how = reduction(send.dtype, op)
        for source, target, result in _stages(how, send, recv):
            self.requests.run(self.comm.Iallreduce, source, (target, how.datatype), how.op)
            how.decode(target, result, self.size)

    def start_all_reduce(self, send: Buffer, recv: Buffer, op: str) -> Callable[[], None]:
        how = reduction(send.dtype, op)
        stages = list(_stages(how, send, recv))
        calls = [(source, (target, how.datatype), how.op) for source, target, _ in stages]
        requests = self.requests.start(self.comm.Iallreduce, calls)
        _pending[id(requests)] = requests

        def wait() -> None:
            with _pending_lock:
                _pending.pop(id(requests), None)
            self.requests.wait(requests)
            for _, target, result in stages:
                how.decode(target, result, self.size)

        return wait

    def reduce(self, send: Buffer, recv: Buffer | None, op: str, root: int) -> None:
        how = reduction(send.dtype, op)
        if recv is None:
            for piece in _pieces(send.view(), how.wire.itemsize):
                self.requests.run(self.comm.Ireduce, (how.encode(piece), how.datatype), None, how.op, root)
            return
        for source, target, result in _stages(how, send, recv):
            if source is MPI.IN_PLACE:  # MPICH can crash on it at a root other than 0
                source = (target.copy(), how.datatype)
            self.requests.run(self.comm.Ireduce, source, (target, how.datatype), how.op, root)
            how.decode(target, result, self.size)

    def reduce_scatter(self, send: Buffer, recv: Buffer, op: str, counts: Sequence[int]) -> None:
        how = reduction(send.dtype, op)
        if not 0 < send.count * how.wire.itemsize <= MAX_CALL_BYTES:
            super().reduce_scatter(send, recv, op, counts)
            return
        result = recv.view()
        target = how.target(result)
        source = how.encode(send.view()), how.datatype
        self.requests.run(self.comm.Ireduce_scatter, source, (target, how.datatype), counts, how.op)
        how.decode(target, result, self.size)

    def broadcast(self, send: Buffer | None, recv: Buffer, root: int) -> None:
        for piece in _byte_pieces(recv if send is None else send):
            self.requests.run(self.comm.Ibcast, piece, root, memory=(send, recv))
        copy_on_host(send, recv)

    def all_gather(self, send: Buffer, recv: Buffer, counts: Sequence[int]) -> None:
        if not 0 < recv.nbytes <= MAX_CALL_BYTES:
            super().all_gather(send, recv, counts)
        elif min(counts) == max(counts):
            self.requests.run(self.comm.Iallgather, _bytes(send), _bytes(recv), memory=(send, recv))
        else:
            parts = _bytes(recv), [n * recv.dtype.itemsize for n in counts]
            self.requests.run(self.comm.Iallgatherv, _bytes(send), parts, memory=(send, recv))

    def exchange(self, sends: Mapping[int, Buffer], recvs: Mapping[int, Buffer]) -> None:
        batches = [
            self.requests.start(post, self._transfers(buffers), buffers)
            for post, buffers in ((self.comm.Irecv, recvs), (self.comm.Isend, sends))
        ]
        copy_on_host(sends.get(self.rank), recvs.get(self.rank))
        for batch in batches:
            self.requests.wait(batch)

    def _transfers(self, buffers: Mapping[int, Buffer]) -> list[tuple[MPI.buffer, int, int]]:
        return [
            (piece, peer, _EXCHANGE_TAG)
            for peer, buffer in buffers.items()
            if peer != self.rank
            for piece in _byte_pieces(buffer)
        ]

    def send(self, buffer: Buffer, peer: int) -> None:
        for piece in _byte_pieces(buffer):
            self.requests.run(self.comm.Isend, piece, peer, self._message_tag, memory=buffer)

    def recv(self, buffer: Buffer, peer: int) -> None:
        for piece in _byte_pieces(buffer):
            self.requests.run(self.comm.Irecv, piece, peer, self._message_tag, memory=buffer)

    def await_message(self, peer: int) -> None:
        self.requests.wait_until(partial(self.comm.Iprobe, peer, self._message_tag))

    def abort(self, abort: Abort, *, tell_all: bool = True) -> None:
        if not MPI.Is_finalized():
            self.requests.abort(abort, tell_all=tell_all)

    def aborted(self) -> Abort | None:
        return self.requests.poll() if self.comm and not MPI.Is_finalized() else self.requests.aborted

    def device_fault(self) -> str | None:
        """Why a collective that this rank has queued on its device will never end. Any thread may ask."""
        with self._closing:
            aborted = self.aborted() if self._threads_allowed else self.requests.aborted
        if aborted and aborted.rank != self.rank and aborted.device_calls < self.device_calls:
            return (
                f"rank {aborted.rank} refused a collective that this rank has queued on its device, or was "
                "interrupted in it, so it will never end; that rank's own error says why"
            )
        return None

    def close(self) -> None:
        if not MPI.Is_finalized():
            with self._closing:
                self.requests.discard_messages()
                # An aborted one keeps its context, or its half-done collectives would match a later group's.
                if not self.requests.aborted:
                    self.comm.Free()


def make_progress(comm: MPI.Intracomm) -> bool:
    """For a rank that waits elsewhere: MPI moves data only inside its calls, and a peer may need ours.

    Says whether work of ours is still under way.
    """
    comm.Iprobe()
    with _pending_lock:
        return any(not request.Get_status() for requests in [*_pending.values()] for request in requests)


def allows_threads() -> bool:
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE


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
