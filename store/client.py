"""The TCP store's client: a pool of connections, and requests that outlast a dropped one."""

from __future__ import annotations

import math
import os
import threading
import time
import weakref
from collections.abc import Sequence

from dlaunch.store import limits, protocol
from dlaunch.store.address import StoreAddress
from dlaunch.store.backend import Backend, Missing
from dlaunch.store.connection import Connection, Silence
from dlaunch.store.errors import StoreError, StoreUnavailable
from dlaunch.store.protocol import Code, ProtocolError

# However small the timeout, one try at connecting, or a reply that is due, gets this long.
LEAST_PATIENCE = 3.0
_LONGEST_DIAL = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5

_backends: weakref.WeakSet[TcpBackend] = weakref.WeakSet()


class TcpBackend(Backend):
    """A request borrows a connection of its own, so a thread that waits holds up no other."""

    def __init__(self, address: StoreAddress, token: str, timeout: float) -> None:
        self._address = address
        self._token = token
        self._retry_seconds = min(timeout, protocol.SESSION_SECONDS / 2)
        self._patience = max(timeout, LEAST_PATIENCE)
        self._instance: bytes | None = None
        self._addresses = ("", "")
        self._closed = threading.Event()
        # Single operations on a list or a set are atomic, and with no lock there is none to fork with.
        self._connections: set[Connection] = set()
        self._idle: list[Connection] = []
        _backends.add(self)
        connection = self._new_connection()
        try:
            self._open(connection, time.monotonic() + timeout)
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)

    def __str__(self) -> str:
        return str(self._address)

    def set(self, key: bytes, value: bytes) -> None:
        self._request(Code.SET, (key, value))

    def get(self, keys: Sequence[bytes], timeout: float) -> list[bytes]:
        return self._request(Code.GET, keys, timeout)[1]

    def wait(self, keys: Sequence[bytes], timeout: float) -> None:
        self._request(Code.WAIT, keys, timeout)

    def add(self, key: bytes, amount: int) -> int:
        return int(self._request(Code.ADD, (key, b"%d" % amount))[1][0])

    def compare_set(self, key: bytes, expected: bytes | None, value: bytes) -> bytes | None:
        fields = (key, value) if expected is None else (key, value, expected)
        code, present = self._request(Code.COMPARE_SET, fields)
        if code == Code.OK:
            return value
        return present[0] if present else None

    def delete(self, key: bytes) -> bool:
        return self._request(Code.DELETE, (key,))[1] == [b"1"]

    def barrier(self, name: bytes, rank: int, size: int, timeout: float) -> None:
        self._request(Code.BARRIER, (name, b"%d" % rank, b"%d" % size), timeout)

    def post(self, messages: Sequence[tuple[bytes, bytes]]) -> None:
        self._request(Code.POST, [field for message in messages for field in message])

    def receive(self, box: bytes, cursor: str, timeout: float) -> tuple[str, list[bytes]]:
        if cursor and not (cursor.isascii() and cursor.isdigit()):
            raise StoreError(f"{cursor!r} is not a cursor that this store gave out")
        try:
            following, *messages = self._request(Code.RECEIVE, (box, cursor.encode() or b"0"), timeout)[1]
        except Missing:
            return cursor, []
        return following.decode(), messages

    def purge(self, prefix: bytes) -> None:
        self._request(Code.PURGE, (prefix,))

    def addresses(self) -> tuple[str, str]:
        return self._addresses

    def close(self) -> None:
        self._closed.set()
        for connection in self._connections.copy():
            connection.interrupt()  # its borrower closes it: the descriptor must not be reused under a poll
        self._close_idle()

    def _close_idle(self) -> None:
        while connection := self._take_idle():
            self._discard(connection)

    def _take_idle(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _new_connection(self) -> Connection:
        connection = Connection(self._address, self._token, self._closed)
        self._connections.add(connection)
        return connection

    def _discard(self, connection: Connection) -> None:
        self._connections.discard(connection)
        connection.close()

    def _leave_to_parent(self) -> None:
        """After a fork. Closing our copies, without a shutdown, leaves the parent's connections working."""
        self._idle.clear()
        for connection in self._connections.copy():
            self._discard(connection)
        was_closed, self._closed = self._closed.is_set(), threading.Event()
        if was_closed:
            self._closed.set()

    def _request(
        self, code: int, fields: Sequence[bytes], timeout: float | None = None
    ) -> tuple[int, list[bytes]]:
        if len(fields) > 3 and sum(map(len, fields)) + 4 * len(fields) + 32 > protocol.REQUEST_FRAME_BYTES:
            raise StoreError(f"the request is over {limits.in_units(2 * limits.VALUE_BYTES)}; make several")
        connection = self._take_idle() or self._new_connection()
        try:
            code, reply = self._exchange(connection, code, fields, timeout)
        except BaseException:  # Ctrl-C too: the reply may yet come, and must not reach the next request
            self._discard(connection)
            raise
        self._idle.append(connection)
        if self._closed.is_set():
            self._close_idle()
        if code == Code.MISSING:
            ranges = map(range, map(int, reply[::2]), map(int, reply[1::2]))
            raise Missing([number for numbers in ranges for number in numbers])
        if code == Code.ERROR:
            raise StoreError(reply[0].decode(errors="replace"))
        return code, reply

    def _exchange(
        self, connection: Connection, code: int, fields: Sequence[bytes], timeout: float | None
    ) -> tuple[int, list[bytes]]:
        """Repeat the request, under one sequence number, until it is answered."""
        connection.sequence += 1
        now = time.monotonic()
        due = now + (timeout or 0)
        give_up: float | None = None
        while True:
            if connection.socket is None:
                self._open(connection, give_up or now + self._retry_seconds)
                now = time.monotonic()
            left = max(0.0, due - now)
            request = fields if timeout is None else (b"%d" % math.ceil(left * 1000), *fields)
            try:
                return connection.exchange(code, request, now + left + self._patience)
            except Silence:
                raise StoreUnavailable(
                    f"the store at {self} has not answered for {left + self._patience:.0f}s: "
                    "its host is frozen or down, or the network is",
                    "unreachable",
                ) from None
            except (OSError, ProtocolError) as error:
                if isinstance(error, OSError) and error.errno is None:
                    raise  # not the network's: the script's own alarm handler raised TimeoutError, say
                connection.close()
                sent, now = now, time.monotonic()
                # A connection that held for a while within a long wait ends the earlier outage.
                if give_up is None or sent + LEAST_PATIENCE < now < due:
                    give_up = now + self._retry_seconds
                elif now >= give_up:
                    self._pause(0)
                    raise StoreUnavailable(
                        f"the connection to the store at {self} keeps dropping "
                        f"({getattr(error, 'strerror', error)}); check the network"
                    ) from None
                else:
                    self._pause(_FIRST_PAUSE)

    def _open(self, connection: Connection, give_up: float) -> None:
        pause = _FIRST_PAUSE
        while True:
            self._pause(0)
            patience = max(LEAST_PATIENCE, min(give_up - time.monotonic(), _LONGEST_DIAL))
            try:
                self._instance = connection.open(self._instance, patience)
            except StoreUnavailable as error:
                connection.close()
                self._pause(0)
                left = give_up - time.monotonic()
                if error.reason == "gone" or left <= 0:
                    raise
                # The jitter keeps a thousand nodes that started together from knocking together.
                self._pause(min(left, pause * (0.5 + os.urandom(1)[0] / 510)))
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self._addresses = connection.addresses
                return

    def _pause(self, seconds: float) -> None:
        """Sleep, but raise as soon as the store is closed."""
        if self._closed.wait(seconds):
            raise StoreUnavailable(
                f"this connection to the store at {self} has been closed", "gone"
            ) from None


def _after_fork() -> None:
    for backend in list(_backends):
        backend._leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
