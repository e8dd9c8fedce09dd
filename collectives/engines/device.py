"""The engine for device memory, over any vendor's library.

Every call is queued on the current stream of the buffers' framework, and returns before it is done.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dlaunch.collectives.arrays.buffer import Buffer
from dlaunch.collectives.arrays.on_device import copy_on_device, current_stream, folded, scratch
from dlaunch.collectives.engines.device_link import Link
from dlaunch.collectives.engines.device_reduction import native_reductions
from dlaunch.collectives.engines.engine import Engine


class DeviceEngine(Engine):
    """For a reduction that the library lacks, each rank collects one part, which its framework folds."""

    def __init__(self, link: Link) -> None:
        self.name, self.rank, self.size = link.vendor.name, link.rank, link.size
        self._link, self._vendor = link, link.vendor
        self._native = native_reductions(link.vendor)
        self._byte = link.vendor.dtypes["uint8"]

    def barrier(self) -> None:
        raise AssertionError("barriers are the host engine's")

    def try_queue_all_reduce(
        self, send: int, recv: int, count: int, dtype: str, op: str, stream: int
    ) -> bool:
        """The short cut, on bare addresses. False means that nothing was done."""
        native = self._native.get((dtype, op))
        if native is None or not count:
            return False
        link, vendor = self._link, self._vendor
        if link.fault:
            raise link.give_up()
        scale, dtype_code, op_code = native
        code = vendor.all_reduce(
            send, recv, count * scale, dtype_code, op_code, link.comm, vendor.stream(stream)
        )
        if code:
            raise link.give_up(code, "all_reduce")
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
        link, vendor = self._link, self._vendor
        if link.fault:
            raise link.give_up()
        # Pairs in one order on all ranks, the lower rank sending first: safe even if each call blocks.
        steps = [(vendor.send, sends), (vendor.recv, recvs)]
        transfers = [
            (call, buffer, peer, vendor.stream(current_stream(buffer)))
            for peer in sorted({*sends, *recvs} - {self.rank})
            for call, buffers in (steps if self.rank < peer else steps[::-1])
            if (buffer := buffers.get(peer)) and buffer.count
        ]
        if not transfers:
            return
        code = vendor.group_start()
        for call, buffer, peer, stream in transfers:
            code = code or call(buffer.address, buffer.nbytes, self._byte, peer, link.comm, stream)
        ended = vendor.group_end()  # after a failure too, or the thread's later calls would join this group
        if code or ended:
            raise link.give_up(code or ended, "an exchange between ranks")

    def send(self, buffer: Buffer, peer: int) -> None:
        self._queue("send", buffer, buffer.address, buffer.nbytes, self._byte, peer)

    def recv(self, buffer: Buffer, peer: int) -> None:
        self._queue("recv", buffer, buffer.address, buffer.nbytes, self._byte, peer)

    def close(self) -> None:
        self._link.close()

    def _fold_own_part(self, send: Buffer, op: str, counts: Sequence[int]) -> Buffer:
        rows = scratch(send, counts[self.rank] * self.size)
        arrivals = rows.split([counts[self.rank]] * self.size)
        self.exchange(dict(enumerate(send.split(counts))), dict(enumerate(arrivals)))
        return folded(rows, self.size, op)

    def _queue(self, call: str, data: Buffer, *arguments: int) -> None:
        link = self._link
        if link.fault:
            raise link.give_up()
        if data.count:
            stream = self._vendor.stream(current_stream(data))
            if code := getattr(self._vendor, call)(*arguments, link.comm, stream):
                raise link.give_up(code, call)
