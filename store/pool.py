"""A client's connections, and requests that outlast a dropped one."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from dlaunch.store.address import StoreAddress
from dlaunch.store.backend import Missing
from dlaunch.store.connection import Connection, NoAnswer
from dlaunch.store.errors import ProtocolError, StoreUnavailable
from dlaunch.store.limits import SESSION_SECONDS
from dlaunch.store.retry import backoff

C = TypeVar("C", bound=Connection)
T = TypeVar("T")

# However small the timeout, one try at connecting, or a reply that is due, gets this long.
LEAST_TIMEOUT = 3.0
_LONGEST_DIAL = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5

_pools: weakref.WeakSet[Pool[Any]] = weakref.WeakSet()


class Pool(Generic[C]):
    """A request borrows a connection of its own, so a thread that waits holds up no other."""

    def __init__(self, address: StoreAddress, timeout: float, make: Callable[[threading.Event], C]) -> None:
        self.addresses = ("", "")
        self.closed = threading.Event()
        self._address, self._make = address, make
        self._retry_seconds = min(timeout, SESSION_SECONDS / 2)
        self.reply_timeout = max(timeout, LEAST_TIMEOUT)
        # Single operations on a list or a set are atomic, and with no lock there is none to fork with.
        self._connections: set[C] = set()
        self._idle: list[C] = []
        _pools.add(self)
        with self.borrow() as connection:
            self._open(connection, time.monotonic() + timeout)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[C]:
        connection = self.take()
        try:
            yield connection
        except Missing:
            self.give_back(connection)
            raise
        except BaseException:
            self.discard(connection)
            raise
        self.give_back(connection)

    def take(self) -> C:
        """A connection for one request, which gets the next number in that connection's sequence."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._make(self.closed)
            self._connections.add(connection)
        connection.sequence += 1
        return connection

    def give_back(self, connection: C) -> None:
        self._idle.append(connection)
        if self.closed.is_set():
            self._close_idle()

    def discard(self, connection: C) -> None:
        """After any failure, Ctrl-C too: the reply may yet come, and must not reach the next request."""
        self._connections.discard(connection)
        connection.close()

    def exchange(
        self,
        connection: C,
        send: Callable[[float, float], T],
        timeout: float = 0,
        failed: tuple[float, Exception] | None = None,
    ) -> T:
        """Repeat `send(seconds left to wait, seconds until the reply is overdue)` until it is answered.

        A caller that has made the first try itself says in `failed` when that began, and how it ended.
        """
        now, error = failed or (time.monotonic(), None)
        due = now + timeout
        give_up: float | None = None
        while True:
            if error:
                self._raise_unless_dropped(error, max(0.0, due - now))
                connection.close()
                sent, now = now, time.monotonic()
                # A connection that held for a while within a long wait ends the earlier outage.
                if give_up is None or sent + LEAST_TIMEOUT < now < due:
                    give_up = now + self._retry_seconds
                elif now >= give_up:
                    self._pause(0)
                    raise StoreUnavailable(
                        f"the connection to the store at {self._address} keeps dropping "
                        f"({getattr(error, 'strerror', error)}); check the network"
                    ) from None
                else:
                    self._pause(_FIRST_PAUSE)
            if connection.socket is None:
                self._open(connection, give_up or now + self._retry_seconds)
                now = time.monotonic()
            left = max(0.0, due - now)
            try:
                return send(left, left + self.reply_timeout)
            except (OSError, ProtocolError) as caught:
                error = caught

    def close(self) -> None:
        self.closed.set()
        for connection in self._connections.copy():
            connection.interrupt()  # its borrower closes it: the descriptor must not be reused under a poll
        self._close_idle()

    def _raise_unless_dropped(self, error: Exception, waited: float) -> None:
        if isinstance(error, NoAnswer):
            raise StoreUnavailable(
                f"the store at {self._address} has not answered for {waited + self.reply_timeout:.0f}s: "
                "its host is frozen or down, or the network is",
                "unreachable",
            ) from None
        if isinstance(error, OSError) and error.errno is None:
            raise error  # not the network's: the script's own alarm handler raised TimeoutError, say

    def _close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self.discard(self._idle.pop())

    def _leave_to_parent(self) -> None:
        """After a fork. Closing our copies, without a shutdown, leaves the parent's connections working."""
        self._idle.clear()
        for connection in self._connections.copy():
            self.discard(connection)
        was_closed, self.closed = self.closed.is_set(), threading.Event()
        if was_closed:
            self.closed.set()

    def _open(self, connection: C, give_up: float) -> None:
        pauses = backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
        while True:
            self._pause(0)
            try:
                connection.open(max(LEAST_TIMEOUT, min(give_up - time.monotonic(), _LONGEST_DIAL)))
            except StoreUnavailable as error:
                connection.close()
                self._pause(0)
                left = give_up - time.monotonic()
                if error.reason == "gone" or left <= 0:
                    raise
                self._pause(min(left, next(pauses)))
            else:
                self.addresses = connection.addresses
                return

    def _pause(self, seconds: float) -> None:
        """Sleep, but raise as soon as the store is closed."""
        if self.closed.wait(seconds):
            raise StoreUnavailable(
                f"this connection to the store at {self._address} has been closed", "gone"
            ) from None


def _after_fork() -> None:
    for pool in list(_pools):
        pool._leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
