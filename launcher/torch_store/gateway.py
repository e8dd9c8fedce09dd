"""Serves this node's ranks on loopback, on one thread, so that a slow store never holds up the agent.

A rank first asks to join, in a line of JSON (child/torch_rendezvous.py). The answer is the port at which
torch's client finds that initialisation's keys, and no others.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from dlaunch.launcher import formatting
from dlaunch.launcher.tasks import Inbox, Tasks, first_of
from dlaunch.launcher.torch_store.join import Joins
from dlaunch.launcher.torch_store.session import Keyspace, Session
from dlaunch.store import Store, StoreError, StoreTimeout, StoreUnavailable
from dlaunch.store.connection import configure_socket
from dlaunch.store.net import listen

_LINE_BYTES = 1024
_LARGEST_GROUP = 1 << 20
_PORTS_KEPT = 16  # the clients of older initialisations go on, but cannot be cloned
_MOST_NOTICES = 8
_FALLBACK = "rank 0 serves torch's store, as "


@dataclass(frozen=True)
class GatewayHooks:
    """They are called on the gateway's thread."""

    connect: Callable[[], Store]  # to the part of the store that the gateway may use
    on_notice: Callable[[str], None]
    on_error: Callable[[Exception], None]
    verbose: bool


class Gateway:
    _store: Store  # once connected

    def __init__(self, listener: socket.socket, master: tuple[str, int], hooks: GatewayHooks) -> None:
        self.joining: dict[int, float] = {}  # by rank in the job: since when
        self._listener, self._master, self._hooks = listener, master, hooks
        self._loopback = listener.getsockname()[0]
        self._tasks = Tasks(hooks.on_error)
        self._closing: Inbox[bool] = Inbox()
        self._ports: dict[str, tuple[int, Tasks]] = {}
        self._said: set[str] = set()
        threading.Thread(target=self._run, name="dlaunch-torch-store", daemon=True).start()

    def close(self) -> None:
        self._closing.post(True)
        if hasattr(self, "_store"):
            self._store.close()  # the thread may be in a request

    def _run(self) -> None:
        try:
            with self._listener, self._hooks.connect() as store:
                asyncio.run(self._serve(store))
        except StoreUnavailable:
            return  # the rendezvous reports that
        except Exception as error:
            self._hooks.on_error(error)

    async def _serve(self, store: Store) -> None:
        self._store, self._joins = store, Joins(store.prefixed("joins"), self._master, self._tasks)
        await first_of(self._accept(self._listener, self._answer), self._closing.get())

    async def _accept(
        self, listener: socket.socket, serve: Callable[[socket.socket], Coroutine[Any, Any, None]]
    ) -> None:
        with listener:
            listener.setblocking(False)
            while True:
                with contextlib.suppress(ConnectionError):
                    sock, _ = await asyncio.get_running_loop().sock_accept(listener)
                    configure_socket(sock)
                    self._tasks.start(serve(sock))

    async def _answer(self, sock: socket.socket) -> None:
        loop, line = asyncio.get_running_loop(), b""
        with sock, contextlib.suppress(ConnectionError):
            while not line.endswith(b"\n") and len(line) < _LINE_BYTES:
                if not (data := await loop.sock_recv(sock, _LINE_BYTES)):
                    return
                line += data
            try:
                request = json.loads(line)
                if "version" in request:
                    self._explain(f"{_FALLBACK}the protocol of torch {request['version']} is not known")
                    return
                asker, rank, size = (int(request[name]) for name in ("asker", "rank", "size"))
                timeout = float(request["timeout"])
            except (ValueError, TypeError, LookupError, OverflowError):
                return  # not one of our ranks
            if 0 <= rank < size <= _LARGEST_GROUP and timeout >= 0:
                self.joining[asker] = time.monotonic()
                try:
                    await first_of(self._join(sock, rank, size, timeout), loop.sock_recv(sock, 1))
                finally:
                    self.joining.pop(asker, None)
                    await asyncio.sleep(0)  # the loop lets go of the socket before it is closed

    async def _join(self, sock: socket.socket, rank: int, size: int, timeout: float) -> None:
        reply: dict[str, object] = {}
        try:
            if name := await self._joins.join(rank, size, timeout or math.inf):
                reply["port"] = self._port_of(name)
            else:
                self._explain(f"{_FALLBACK}some rank went to MASTER_PORT without asking dlaunch")
        except StoreTimeout as late:
            reply["error"] = (
                f"Timed out after {timeout:g} seconds waiting for {formatting.ranks(late.missing)} to join. "
                f"{size - len(late.missing)}/{size} ranks joined."
            )
        except StoreError as error:
            reply["error"] = f"cannot join the other ranks through the job's store: {error}"
        sock.send(json.dumps(reply).encode() + b"\n")

    def _port_of(self, name: str) -> int:
        if name not in self._ports:
            space, listener = Keyspace(self._store.prefixed(name), self._tasks), listen(self._loopback, 0)
            accepting = Tasks(self._hooks.on_error)
            accepting.start(self._accept(listener, lambda sock: Session(sock, space, self._refused).run()))
            self._ports[name] = listener.getsockname()[1], accepting
            if len(self._ports) > _PORTS_KEPT:
                self._ports.pop(next(iter(self._ports)))[1].cancel()
        return self._ports[name][0]

    def _refused(self, error: Exception) -> None:
        if not isinstance(error, StoreUnavailable):
            self._say(f"warning: torch's store refused a request, and closed that connection: {error}")

    def _explain(self, text: str) -> None:
        if self._hooks.verbose:
            self._say(text)

    def _say(self, text: str) -> None:
        if text not in self._said and len(self._said) < _MOST_NOTICES:
            self._said.add(text)
            self._hooks.on_notice(formatting.printable(text))
