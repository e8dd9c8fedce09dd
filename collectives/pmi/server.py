"""Serves PMI-1 to ranks, each on a socket of its own, from an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dlaunch.collectives.pmi.protocol import BARRIER_OUT, LINE_LIMIT, Block, Responder


@dataclass(frozen=True)
class PmiHooks:
    # All ranks of this server are in a barrier, with what they put since the last. Answer with `release`.
    on_barrier: Callable[[dict[str, str]], None]
    on_abort: Callable[[int, int], None]  # the rank, and its code
    on_broken_barrier: Callable[[], None] = lambda: None  # some wait in it, and another has hung up


class PmiServer:
    """For `served` of the job's `size` ranks."""

    def __init__(self, kvsname: str, size: int, served: int, blocks: list[Block], hooks: PmiHooks) -> None:
        self._served, self._hooks = served, hooks
        self._responder = Responder(kvsname, size, blocks, self._enter_barrier, hooks.on_abort)
        self._loop = asyncio.get_running_loop()
        self._sockets: dict[int, socket.socket] = {}
        self._one_has_left = False
        self.waiting: dict[int, float] = {}  # the ranks in the barrier, and since when

    def attach(self, rank: int, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._sockets[rank] = sock
        self._loop.add_reader(sock, self._read, rank, bytearray())

    def release(self, values: Mapping[str, str]) -> None:
        """End the barrier. `values` are what the ranks of other servers have put."""
        self._responder.values.update(values)
        waiting, self.waiting = self.waiting, {}
        for rank in waiting:
            self._reply(rank, BARRIER_OUT)

    def hang_up(self, rank: int) -> None:
        if sock := self._sockets.pop(rank, None):
            self._loop.remove_reader(sock)
            sock.close()
            self._one_has_left = True

    def close(self) -> None:
        for rank in list(self._sockets):
            self.hang_up(rank)

    def _read(self, rank: int, buffer: bytearray) -> None:
        try:
            data = self._sockets[rank].recv(LINE_LIMIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, buffer[:] = (buffer + data).split(b"\n")
        for line in lines:
            if reply := self._responder.reply(rank, line):
                self._reply(rank, reply)
        if not data or len(buffer) > LINE_LIMIT:
            self.hang_up(rank)
        if self._one_has_left and 0 < len(self.waiting) < self._served:
            self._hooks.on_broken_barrier()

    def _reply(self, rank: int, reply: bytes) -> None:
        if sock := self._sockets.get(rank):
            with contextlib.suppress(OSError):
                sock.send(reply)

    def _enter_barrier(self, rank: int) -> None:
        self.waiting[rank] = self._loop.time()
        if len(self.waiting) == self._served:
            put, self._responder.unpublished = self._responder.unpublished, {}
            self._hooks.on_barrier(put)
