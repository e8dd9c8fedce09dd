"""The TCP store's client."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import cast

from dlaunch.store import errors, formatting, limits
from dlaunch.store.address import StoreAddress
from dlaunch.store.backend import Backend, Missing
from dlaunch.store.errors import ProtocolError, StoreError, StoreUnavailable, Unavailability
from dlaunch.store.pool import Pool
from dlaunch.store.tcp import protocol
from dlaunch.store.tcp.connection import Credentials, TcpConnection
from dlaunch.store.tcp.protocol import Code


class TcpBackend(Backend):
    _connection_type = TcpConnection

    def __init__(self, address: StoreAddress, token: str, timeout: float, session_mark: bytes) -> None:
        self._address = address
        make = functools.partial(self._connection_type, address, Credentials(token, session_mark))
        self._pool = Pool(address, timeout, make)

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

    def append(self, key: bytes, value: bytes) -> None:
        self._request(Code.APPEND, (key, value))

    def keys(self, prefix: bytes) -> list[bytes]:
        return self._request(Code.KEYS, (prefix,))[1]

    def delete(self, key: bytes) -> bool:
        return self._request(Code.DELETE, (key,))[1] == [b"1"]

    def barrier(self, name: bytes, rank: int, size: int, timeout: float) -> None:
        self._request(Code.BARRIER, (name, b"%d" % rank, b"%d" % size), timeout)

    def post(self, messages: Sequence[tuple[bytes, bytes]]) -> None:
        self._request(Code.POST, [field for message in messages for field in message])

    def receive(self, box: bytes, cursor: str, timeout: float) -> tuple[str, list[bytes]]:
        if cursor and not (cursor.isascii() and cursor.isdigit()):
            raise errors.foreign_cursor(cursor)
        try:
            following, *messages = self._request(Code.RECEIVE, (box, cursor.encode() or b"0"), timeout)[1]
        except Missing:
            return cursor, []
        return following.decode(), messages

    def purge(self, prefix: bytes) -> bool:
        return self._request(Code.PURGE, (prefix,))[1] == [b"1"]

    def keep(self, name: bytes, *, is_prefix: bool) -> None:
        """Nothing expires here."""

    def addresses(self) -> tuple[str, str]:
        return self._pool.addresses

    def close(self) -> None:
        self._pool.close()

    def _request(self, code: int, fields: Sequence[bytes], timeout: float = 0) -> tuple[int, list[bytes]]:
        if len(fields) > 3:
            check_size(fields)
        # This is every request's path, so the first try goes without `borrow` and `exchange`.
        pool = self._pool
        connection = pool.take()
        try:
            answer, failed, began = None, None, time.monotonic()
            if connection.socket:
                try:
                    answer, reply = connection.exchange(code, fields, timeout, timeout + pool.reply_timeout)
                except (OSError, ProtocolError) as error:
                    failed = began, error
            if answer is None:
                send = functools.partial(connection.exchange, code, fields)
                answer, reply = pool.exchange(connection, send, timeout, failed)
        except BaseException:
            pool.discard(connection)
            raise
        pool.give_back(connection)
        if answer != Code.OK:
            raise_if_refused(answer, reply)
        return answer, reply


def check_size(fields: Sequence[bytes]) -> None:
    if sum(map(len, fields)) + 4 * len(fields) + 32 > protocol.REQUEST_FRAME_BYTES:
        raise StoreError(f"the request is over {formatting.size(2 * limits.VALUE_BYTES)}; make several")


def raise_if_refused(code: int, fields: Sequence[bytes]) -> None:
    if code == Code.MISSING:
        raise Missing(protocol.decode_gaps(fields))
    if code == Code.ERROR:
        raise StoreError(fields[0].decode(errors="replace"))
    if code == Code.UNAVAILABLE:
        raise StoreUnavailable(fields[1].decode(errors="replace"), cast(Unavailability, fields[0].decode()))
