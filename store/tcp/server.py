"""The TCP store's server: one thread that moves bytes between sockets and the `StateMachine`."""

from __future__ import annotations

import contextlib
import select
import socket
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from dlaunch.store import limits
from dlaunch.store.connection import LONGEST_POLL
from dlaunch.store.errors import StoreError
from dlaunch.store.net import is_loopback
from dlaunch.store.store import encode_key
from dlaunch.store.tcp.clients import Clients, earliest
from dlaunch.store.tcp.keyspace import Keyspace
from dlaunch.store.tcp.state_machine import StateMachine


class ServerUsage(NamedTuple):
    clients: int
    keys: int
    memory: int
    memory_limit: int


class StoreServer:
    """Serves the store on `listener`, a bound socket that it takes over. An empty `token` admits anyone.

    `address_key` holds this machine's address as the last client from another reached it, after any NAT.
    `mark` begins its instance, which it tells to anyone: see search.py.
    """

    def __init__(
        self,
        listener: socket.socket,
        token: str,
        *,
        memory_limit: int = limits.MEMORY_BYTES,
        initial: Mapping[str, bytes] | None = None,
        address_key: str = "",
        mark: bytes = b"",
    ) -> None:
        keyspace = Keyspace(memory_limit)
        for key, value in (initial or {}).items():
            keyspace.set(encode_key(key), value)
        self._machine = StateMachine(keyspace)
        self._keyspace, self._address_key = keyspace, address_key
        self._memory_limit = memory_limit
        self.port: int = listener.getsockname()[1]
        self._wakeup, self._waker = socket.socketpair()
        # The two have the same methods and flags. Going through `selectors` is measurably slower.
        epoll = getattr(select, "epoll", None)
        self._poll: select.poll = epoll() if epoll else select.poll()
        self._ticks = 1 if epoll else 1000  # in a second
        self._poll.register(self._wakeup, select.POLLIN)
        on_admitted = self._note_address if address_key else None
        self._clients = Clients(listener, token, self._machine, self._poll, on_admitted, mark)

        self._thread: threading.Thread | None = None
        self._close_by: float | None = None
        self._closed = threading.Event()

    def start(self) -> None:
        """Serve in a daemon thread."""
        self._thread = threading.Thread(target=self._serve, name="dlaunch-store", daemon=True)
        self._thread.start()

    def usage(self) -> ServerUsage:
        """From any thread."""
        keyspace = self._keyspace
        return ServerUsage(
            self._clients.count, len(keyspace.values), keyspace.memory_used, self._memory_limit
        )

    def wait(self) -> None:
        """Until it has stopped serving."""
        self._closed.wait()

    def close(self, linger: float = 0) -> None:
        """Stop serving, once every client has disconnected or `linger` seconds have passed."""
        self._close_by = time.monotonic() + linger
        if self._thread is None:
            self._release()
            return
        with contextlib.suppress(OSError):  # it has stopped already
            self._waker.send(b"!")
        if self._thread is not threading.current_thread():
            self._closed.wait()

    def _serve(self) -> None:
        try:
            if not self._closed.is_set():
                self._loop()
        finally:
            self._release()

    def _loop(self) -> None:
        machine, clients, wakeup = self._machine, self._clients, self._wakeup.fileno()
        while True:
            now = time.monotonic()
            deadline = machine.expire(now)
            if machine.replies:
                clients.send_replies()
            if (timer := clients.run_timers(now)) is not None or self._close_by is not None:
                deadline = earliest(deadline, timer, self._close_by)
                if self._close_by is not None and (now >= self._close_by or not clients.any_is_admitted):
                    return
            if deadline is None:
                events = self._poll.poll()
            else:
                left = deadline - now if deadline > now else 0
                events = self._poll.poll(self._ticks * min(left, LONGEST_POLL))
            for descriptor, _ in events:
                if descriptor == wakeup:
                    self._wakeup.recv(64)
                else:
                    clients.handle(descriptor)

    def _release(self) -> None:
        for resource in (self._clients, self._wakeup, self._waker):
            resource.close()
        if hasattr(self._poll, "close"):
            self._poll.close()
        self._closed.set()

    def _note_address(self, connection: socket.socket) -> None:
        ours, theirs = (
            end[0].removeprefix("::ffff:") for end in (connection.getsockname(), connection.getpeername())
        )
        if ours != theirs and not is_loopback(ours):
            with contextlib.suppress(StoreError):  # it is full, and the earlier address will do
                self._keyspace.set(encode_key(self._address_key), ours.encode())
