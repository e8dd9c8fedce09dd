"""The agent as the process manager of MPICH's family of MPIs."""

from __future__ import annotations

import asyncio
import contextlib
import json
import socket
from collections.abc import Callable

from dlaunch.collectives.pmi.protocol import BARRIER_OUT, LINE_LIMIT, Block, Responder
from dlaunch.launcher.agent.waits import in_thread
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.store import Store, StoreTimeout, StoreUnavailable

_EXCHANGE_WAIT = 5.0
_RETRY_PAUSE = 0.2


def _blocks(layout: list[list[int]]) -> list[Block]:
    blocks, first = [], 0
    for nodes, nproc in layout:
        blocks.append((first, nodes, nproc))
        first += nodes
    return blocks


class PmiServer:
    """Serves one attempt's local ranks. At each barrier, what they put reaches the others by the store."""

    def __init__(
        self, keys: Store, kvsname: str, place: Assignment, nproc: int, on_abort: Callable[[int, int], None]
    ) -> None:
        self._keys, self._place, self._nproc = keys, place, nproc
        self._responder = Responder(
            kvsname, place.world_size, _blocks(place.layout), self._enter_barrier, on_abort
        )
        self._loop = asyncio.get_running_loop()
        self._sockets: dict[int, socket.socket] = {}
        self._barriers = 0
        self._exchange: asyncio.Task[None] | None = None
        self.waiting: dict[int, float] = {}  # local ranks in the barrier, and since when

    def attach(self, local_rank: int) -> socket.socket:
        """Returns the rank's end."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self._sockets[local_rank] = ours
        self._loop.add_reader(ours, self._read, local_rank, bytearray())
        return theirs

    def close(self) -> None:
        if self._exchange:
            self._exchange.cancel()
        for local_rank in list(self._sockets):
            self._detach(local_rank)

    def _detach(self, local_rank: int) -> None:
        sock = self._sockets.pop(local_rank)
        self._loop.remove_reader(sock)
        sock.close()

    def _read(self, local_rank: int, buffer: bytearray) -> None:
        try:
            data = self._sockets[local_rank].recv(LINE_LIMIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, buffer[:] = (buffer + data).split(b"\n")
        for line in lines:
            if reply := self._responder.reply(local_rank, line):
                self._reply(local_rank, reply)
        if not data or len(buffer) > LINE_LIMIT:
            self._detach(local_rank)

    def _reply(self, local_rank: int, reply: bytes) -> None:
        if sock := self._sockets.get(local_rank):
            with contextlib.suppress(OSError):
                sock.send(reply)

    def _enter_barrier(self, local_rank: int) -> None:
        self.waiting[local_rank] = self._loop.time()
        if len(self.waiting) == self._nproc:
            self._exchange = self._loop.create_task(self._pass_barrier())

    async def _pass_barrier(self) -> None:
        """It lasts as long as the slowest rank takes to get here; the watch for stalls covers that."""
        own, self._responder.unpublished = json.dumps(self._responder.unpublished).encode(), {}
        self._barriers += 1
        keys = [f"pmi/{self._barriers}/{node_rank}" for node_rank in range(self._place.nnodes)]

        def exchange() -> list[bytes]:
            self._keys.set(keys[self._place.node_rank], own)
            return self._keys.multi_get(keys, timeout=_EXCHANGE_WAIT)

        published = None
        while published is None:
            try:
                published = await in_thread(exchange)
            except (StoreTimeout, StoreUnavailable):
                await asyncio.sleep(_RETRY_PAUSE)
        for values in published:
            self._responder.values.update(json.loads(values))
        waiting, self.waiting = self.waiting, {}
        for local_rank in waiting:
            self._reply(local_rank, BARRIER_OUT)
