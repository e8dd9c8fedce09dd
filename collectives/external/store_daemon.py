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
import socket
import sys
from collections.abc import Callable
from typing import Any

from dlaunch.collectives.external import departures
from dlaunch.collectives.pmi.protocol import blocks
from dlaunch.collectives.pmi.server import PmiHooks, PmiServer
from dlaunch.store import StoreError, connect, limits, net
from dlaunch.store.address import join_host_port
from dlaunch.store.serve import serve
from dlaunch.store.tcp.clients import HANDSHAKE_SECONDS

_LONGEST_GREETING = 256


async def _serve_pmi(
    listener: socket.socket, kvsname: str, size: int, password: bytes, on_end: Callable[[int], None]
) -> None:
    """Each rank begins with one line: the password, its rank and its node's number."""
    loop = asyncio.get_running_loop()
    joined: dict[int, tuple[int, socket.socket]] = {}
    greeting: set[asyncio.Task[None]] = set()

    async def admit(sock: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError, asyncio.TimeoutError):
            given, rank, node = (await asyncio.wait_for(_read_line(sock), HANDSHAKE_SECONDS)).split()
            if hmac.compare_digest(given, password):
                joined[int(rank)] = int(node), sock
                if len(joined) == size:
                    _answer(kvsname, joined, on_end)
                return
        sock.close()

    listener.setblocking(False)
    while True:
        with contextlib.suppress(ConnectionError):
            task = loop.create_task(admit((await loop.sock_accept(listener))[0]))
            greeting.add(task)
            task.add_done_callback(greeting.discard)


async def _read_line(sock: socket.socket) -> bytes:
    """A byte at a time, since what follows is for the PMI server."""
    connection = b""
    while not connection.endswith(b"\n"):
        if len(connection) > _LONGEST_GREETING or not (
            byte := await asyncio.get_running_loop().sock_recv(sock, 1)
        ):
            raise ValueError("no greeting")
        connection += byte
    return connection


def _answer(
    kvsname: str, joined: dict[int, tuple[int, socket.socket]], on_end: Callable[[int], None]
) -> None:
    """Hanging up makes MPI fail instead of wait. The rank then exits, and its launcher ends the others."""

    def fail_barrier() -> None:
        while server.waiting:
            server.hang_up(server.waiting.popitem()[0])

    def abort(rank: int, _code: int) -> None:
        server.hang_up(rank)

    size, hooks = len(joined), PmiHooks(lambda _: server.release(), abort, fail_barrier, on_hang_up=on_end)
    server: PmiServer = PmiServer(kvsname, size, size, blocks(joined[rank][0] for rank in range(size)), hooks)
    for rank, (_, sock) in joined.items():
        server.attach(rank, sock)


async def _serve(setup: dict[str, Any]) -> None:
    store = serve(setup["token"], socket.socket(fileno=setup["store"]))

    async def outlive_the_ranks() -> None:
        await asyncio.to_thread(os.read, setup["lifeline"], 1)
        await asyncio.to_thread(store.close, limits.WAIT_SECONDS)
        os._exit(0)

    def announce_end(rank: int) -> None:
        # On a connection of its own, since an open one would keep this process alive.
        url = f"tcp://{join_host_port(net.LOOPBACK, store.port)}"
        with contextlib.suppress(StoreError), connect(url, token=setup["token"], timeout=0) as client:
            if client.compare_set("finalize", b"yes", b"yes") != b"yes":  # else all are ending
                departures.announce(client, rank)

    listener = socket.socket(fileno=setup["pmi"])
    pmi = _serve_pmi(listener, setup["kvsname"], setup["size"], setup["password"].encode(), announce_end)
    await asyncio.gather(pmi, outlive_the_ranks())


def main() -> None:
    setup = json.load(sys.stdin)
    net.raise_file_limit()  # each rank takes several descriptors
    if os.fork():  # not the rank's child, which the script might wait for
        os._exit(0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    asyncio.run(_serve(setup))
