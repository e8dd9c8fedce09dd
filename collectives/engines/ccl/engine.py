"""The engine for device memory, over any vendor's library.

Every call is queued on the current stream of the buffers' framework, and returns before it is done.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dlaunch.collectives.arrays.buffer import DTYPES, Buffer, DType
from dlaunch.collectives.arrays.on_device import copy_on_device, current_stream, folded, scratch
from dlaunch.collectives.engines.ccl.comm import CclComm
from dlaunch.collectives.engines.ccl.library import CclLibrary
from dlaunch.collectives.engines.engine import OPS_BY_KIND, Engine

_BOOL_OPS = {"sum": "max", "max": "max", "prod": "min", "min": "min"}


class NativeReduction(NamedTuple):
    scale: int  # the library's elements for each of ours
    dtype: int
    op: int


@functools.cache
def native_reductions(ccl: CclLibrary) -> dict[tuple[str, str], NativeReduction]:
    """Those for which the library gives NumPy's answer, by our names of dtype and op.

    Devices' min and max drop a NaN, which would hide a diverged rank, so those of floats are left out.
    """
    return {
        (dtype.name, op): NativeReduction(scale, ccl.dtypes[as_dtype], ccl.ops[as_op])
        for dtype in DTYPES.values()
        for op in OPS_BY_KIND[dtype.kind]
        for scale, as_dtype, as_op in _equivalents(dtype, op)
        if as_dtype in ccl.dtypes and as_op in ccl.ops
    }


def _equivalents(dtype: DType, op: str) -> list[tuple[int, str, str]]:
    if dtype.kind == "bool":
        return [(1, "uint8", _BOOL_OPS[op])]
    if dtype.kind == "complex":
        return [] if op == "prod" else [(2, f"float{4 * dtype.itemsize}", op)]
    if dtype.kind == "float" and op in ("min", "max"):
        return []
    return [(1, dtype.name, op)]


class CclEngine(Engine):
    """For a reduction that the library lacks, each rank collects one part, which its framework folds."""

    def __init__(self, comm: CclComm) -> None:
        self.name, self.rank, self.size = comm.ccl.name, comm.rank, comm.size
        self._comm, self._ccl = comm, comm.ccl
        self._native = native_reductions(comm.ccl)
        self._byte = comm.ccl.dtypes["uint8"]

    def barrier(self) -> None:
        raise AssertionError("barriers are the host engine's")

    def try_queue_all_reduce(
        self, send: int, recv: int, count: int, dtype: str, op: str, stream: int
    ) -> bool:
        """The fast path, on bare addresses. False means that nothing was done."""
        native = self._native.get((dtype, op))
        if native is None or not count:
            return False
        comm, ccl = self._comm, self._ccl
        scale, dtype_code, op_code = native
        arguments = send, recv, count * scale, dtype_code, op_code, comm.handle, ccl.stream(stream)
        comm.queue("all_reduce", ccl.all_reduce, *arguments)
        return True

    def all_reduce(self, send: Buffer, recv: Buffer, op: str) -> None:
        if send.count and not self.try_queue_all_reduce(
            send.address, recv.address, send.count, send.dtype.name, op, current_stream(send)
        ):
            least, extra = divmod(send.count, self.size)
            counts = [least + (rank < extra) for rank in range(self.size)]
            self.all_gather(self._fold_own_part(send, op, counts), recv, counts)

    def reduce(self, send: Buffer, recv: Buffer | None, op: str, root: int) -> None:
        recv = recv or scratch(send, send.count)  # not every library promises to leave it alone off the root
        if native := self._native.get((send.dtype.name, op)):
            self._queue("reduce", send, send.address, recv.address, send.count * native[0], *native[1:], root)
        else:
            self.all_reduce(send, recv, op)

    def reduce_scatter(self, send: Buffer, recv: Buffer, op: str, counts: Sequence[int]) -> None:
        native = self._native.get((send.dtype.name, op))
        if native is None:
            copy_on_device(self._fold_own_part(send, op, counts), recv)
        elif min(counts) == max(counts):
            self._queue(
                "reduce_scatter", send, send.address, recv.address, recv.count * native[0], *native[1:]
            )
        else:
            super().reduce_scatter(send, recv, op, counts)

    def broadcast(self, send: Buffer | None, recv: Buffer, root: int) -> None:
        source = send or recv
        self._queue("broadcast", recv, source.address, recv.address, recv.nbytes, self._byte, root)

    def all_gather(self, send: Buffer, recv: Buffer, counts: Sequence[int]) -> None:
        if min(counts) == max(counts):
            self._queue("all_gather", send, send.address, recv.address, send.nbytes, self._byte)
        else:
            super().all_gather(send, recv, counts)

    def exchange(self, sends: Mapping[int, Buffer], recvs: Mapping[int, Buffer]) -> None:
        copy_on_device(sends.get(self.rank), recvs.get(self.rank))
        comm, ccl = self._comm, self._ccl
        if comm.fault:
            raise comm.abort()
        # Pairs in one order on all ranks, the lower rank sending first: safe even if each call blocks.
        steps = [(ccl.send, sends), (ccl.recv, recvs)]
        transfers = [
            (call, buffer, peer, ccl.stream(current_stream(buffer)))
            for peer in sorted({*sends, *recvs} - {self.rank})
            for call, buffers in (steps if self.rank < peer else steps[::-1])
            if (buffer := buffers.get(peer)) and buffer.count
        ]

        def as_one_group() -> int:
            code = ccl.group_start()
            for call, buffer, peer, stream in transfers:
                code = code or call(buffer.address, buffer.nbytes, self._byte, peer, comm.handle, stream)
            ended = ccl.group_end()  # after a failure too, or the thread's later calls would join this group
            return code or ended

        if transfers:
            comm.queue("an exchange between ranks", as_one_group)

    def send(self, buffer: Buffer, peer: int) -> None:
        self._queue("send", buffer, buffer.address, buffer.nbytes, self._byte, peer)

    def recv(self, buffer: Buffer, peer: int) -> None:
        self._queue("recv", buffer, buffer.address, buffer.nbytes, self._byte, peer)

    def close(self, *, at_exit: bool = False) -> None:
        self._comm.close(at_exit=at_exit)

    def _fold_own_part(self, send: Buffer, op: str, counts: Sequence[int]) -> Buffer:
        rows = scratch(send, counts[self.rank] * self.size)
        received = rows.split([counts[self.rank]] * self.size)
        self.exchange(dict(enumerate(send.split(counts))), dict(enumerate(received)))
        return folded(rows, self.size, op)

    def _queue(self, call: str, data: Buffer, *arguments: int) -> None:
        comm = self._comm
        if comm.fault:
            raise comm.abort()
        if data.count:
            stream = self._ccl.stream(current_stream(data))
            comm.queue(call, getattr(self._ccl, call), *arguments, comm.handle, stream)
