"""Serves this node's ranks on loopback, on the event loop of the node's relay.

A rank first asks to join, in a line of JSON (child/hooks/torch_rendezvous.py). The answer is the port at
which torch's client finds that initialisation's keys, and no others.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any

from dlaunch.launcher import formatting
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.tasks import Tasks, first_of
from dlaunch.launcher.torch_store.join import Joins
from dlaunch.launcher.torch_store.session import Keyspace, Session
from dlaunch.store import StoreError, StoreTimeout, StoreUnavailable
from dlaunch.store.connection import configure_socket
from dlaunch.store.net import listen
from dlaunch.store.relay.caller import Caller
from dlaunch.store.relay.view import RelayView

_LINE_BYTES = 1024
_LARGEST_GROUP = 1 << 20
_INITIALISATIONS_KEPT = 16  # the clients of older ones go on, but cannot be cloned
_MOST_NOTICES = 8
_FALLBACK = "rank 0 serves torch's store, as "


@dataclass(frozen=True)
class GatewayHooks:
    """They are called on the relay's thread."""

    caller: Callable[[int], Caller | None]  # by its rank in the world, if it is one of this node's
    on_notice: Callable[[str], None]
    on_error: Callable[[Exception], None]
    verbose: bool


class _Initialisation:
    def __init__(self, space: Keyspace, accepting: Tasks) -> None:
        self.space, self.accepting = space, accepting
        self.ports: dict[Caller, int] = {}  # one each, since torch's client does not say whose it is


class Gateway:
    """`store` is the part that it may use."""

    def __init__(
        self, store: RelayView, listener: socket.socket, master: tuple[str, int], hooks: GatewayHooks
    ) -> None:
        self.joining: dict[int, float] = {}  # by rank in the job: since when
        self._store, self._joins, self._hooks = store, Joins(store.prefixed("joins"), master), hooks
        self._loopback = listener.getsockname()[0]
        self._tasks = Tasks(hooks.on_error)
        self._initialisations: dict[str, _Initialisation] = {}
        self._said: set[str] = set()
        self._tasks.start(self._accept(listener, self._answer))

    def close(self) -> None:
        self._tasks.cancel()
        for each in self._initialisations.values():
            each.accepting.cancel()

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
            caller = self._hooks.caller(asker)
            if caller and 0 <= rank < size <= _LARGEST_GROUP and timeout >= 0:
                self.joining[asker] = time.monotonic()
                try:
                    await first_of(self._join(sock, caller, rank, size, timeout), loop.sock_recv(sock, 1))
                finally:
                    self.joining.pop(asker, None)
                    await asyncio.sleep(0)  # the loop lets go of the socket before it is closed

    async def _join(self, sock: socket.socket, caller: Caller, rank: int, size: int, timeout: float) -> None:
        reply: dict[str, object] = {}
        try:
            if name := await self._joins.join(caller, rank, size, timeout or math.inf):
                reply["port"] = self._port_of(name, size, caller)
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

    def _port_of(self, name: str, size: int, caller: Caller) -> int:
        known = self._initialisations
        if name not in known:
            known[name] = _Initialisation(
                Keyspace(self._store.prefixed(name), size), Tasks(self._hooks.on_error)
            )
            if len(known) > _INITIALISATIONS_KEPT:
                known.pop(next(iter(known))).accepting.cancel()
        own = known[name]
        if caller not in own.ports:
            listener = listen(self._loopback, 0)
            own.ports[caller] = listener.getsockname()[1]
            own.accepting.start(
                self._accept(listener, lambda sock: Session(sock, own.space, caller, self._refused).run())
            )
        return own.ports[caller]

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
