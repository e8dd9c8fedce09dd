"""The process that serves the store, and PMI, to a job whose launcher does not.

A rank's thread could not: MPI starts with the interpreter's lock held, and the others may outlive the rank.
It ends once the rank that started it has gone and no other is connected.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import os
import resource
import socket
import sys
from itertools import groupby

from dlaunch.collectives.pmi import BARRIER_OUT, LINE_LIMIT, Block, Responder
from dlaunch.store import limits
from dlaunch.store.tcp.server import HANDSHAKE_SECONDS, StoreServer


class PmiHub:
    """All ranks connect here. Each begins with one line: the password, its rank and its node's number."""

    def __init__(self, kvsname: str, size: int, password: str) -> None:
        self._size, self._password = size, password.encode()
        self._responder = Responder(kvsname, size, self._enter_barrier, self._abort)
        self._ranks: dict[int, asyncio.StreamWriter] = {}
        self._nodes: dict[int, int] = {}
        self._all_here = asyncio.Event()
        self._waiting: set[int] = set()

    async def attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, asyncio.TimeoutError):
            password, *numbers = (await asyncio.wait_for(reader.readline(), HANDSHAKE_SECONDS)).split()
            if hmac.compare_digest(password, self._password):
                rank, self._nodes[rank] = map(int, numbers)
                self._ranks[rank] = writer
                try:
                    await self._serve(rank, reader, writer)
                finally:
                    writer.close()
                    self._settle_barrier()

    async def _serve(self, rank: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._nodes) == self._size:
            self._responder.map_processes(blocks([self._nodes[rank] for rank in range(self._size)]))
            self._all_here.set()
        await self._all_here.wait()
        while line := await reader.readline():
            writer.write(self._responder.reply(rank, line.rstrip(b"\n")))

    def _enter_barrier(self, rank: int) -> None:
        self._waiting.add(rank)
        self._settle_barrier()

    def _settle_barrier(self) -> None:
        if len(self._waiting) == self._size:
            while self._waiting:
                self._ranks[self._waiting.pop()].write(BARRIER_OUT)
        elif any(writer.is_closing() for writer in self._ranks.values()):
            while self._waiting:  # it can never end, and hanging up makes MPI fail instead of wait
                self._ranks[self._waiting.pop()].close()

    def _abort(self, rank: int, _status: int) -> None:
        self._ranks[rank].close()  # the rank then exits, and its launcher ends the others


def blocks(nodes: list[int]) -> list[Block]:
    """Each rank's node, in PMI's short form."""
    found: list[Block] = []
    for node, ranks in groupby(nodes):
        nproc = len(list(ranks))
        if found and (found[-1][0] + found[-1][1], found[-1][2]) == (node, nproc):
            found[-1] = found[-1][0], found[-1][1] + 1, nproc
        else:
            found.append((node, 1, nproc))
    return found


async def _serve(store: StoreServer, hub: PmiHub, pmi_listener: socket.socket, lifeline: int) -> None:
    store.start()
    await asyncio.start_server(hub.attend, sock=pmi_listener, limit=LINE_LIMIT, backlog=socket.SOMAXCONN)
    await asyncio.to_thread(os.read, lifeline, 1)
    await asyncio.to_thread(store.close, limits.WAIT_SECONDS)
    os._exit(0)


def main() -> None:
    orders = json.load(sys.stdin)
    with contextlib.suppress(ValueError, OSError):  # each rank takes several descriptors
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if os.fork():  # not the rank's child, which the script might wait for
        os._exit(0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    store = StoreServer(socket.socket(fileno=orders["store"]), orders["token"])
    hub = PmiHub(orders["kvsname"], orders["size"], orders["password"])
    asyncio.run(_serve(store, hub, socket.socket(fileno=orders["pmi"]), orders["lifeline"]))
