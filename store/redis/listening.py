"""Redis for a relay, which waits for many keys and barriers in one blocking read."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from dlaunch.store.address import RedisSettings, StoreAddress
from dlaunch.store.redis import backend
from dlaunch.store.redis.backend import RedisBackend, missing_at_barrier
from dlaunch.store.redis.connection import NAMESPACE


class Bell(NamedTuple):
    """A stream that gets an entry after this position when what is awaited may have come."""

    stream: bytes
    position: bytes


class ListeningBackend(RedisBackend):
    """One thread may be in `await_bells`, while another makes all other calls."""

    def __init__(self, address: StoreAddress, settings: RedisSettings, timeout: float) -> None:
        super().__init__(address, settings, timeout, reserve=False)
        self._own_bell = Bell(_new_session() + backend._WAKEUP, b"0")
        self.round_seconds = backend._ROUND  # whoever waits must ask again this often
        self._idle_sessions: list[bytes] = []
        self._numbers = itertools.count(1)

    def listen(self, key: bytes) -> Bell | None:
        """None if the key exists."""
        found = self._ask("absent", 1, backend._VALUE + key)
        return Bell(backend._VALUE + key + backend._WAKEUP, found[0]) if found else None

    def party(self, name: bytes, size: bytes) -> Party:
        return Party(self, name, int(size))

    def call_roll(self, name: bytes) -> None:
        self._ask("roll_call", backend._BARRIER + name)

    def await_bells(self, positions: Mapping[bytes, bytes], due: float) -> Collection[bytes] | None:
        """The streams that have rung. None at `due`, and after a reconnection, when any may be lost."""
        own, sent = self._own_bell, False

        def read(left: float, timeout: float) -> Any:
            nonlocal sent
            if sent or not left:
                return None
            sent = True
            streams = [own.stream, *positions, own.position, *positions.values()]
            return connection.call([("XREAD", "BLOCK", math.ceil(left * 1000), "STREAMS", *streams)], timeout)

        with self._pool.borrow() as connection:
            rung = dict(self._pool.exchange(connection, read, max(0.0, due - time.monotonic())) or ())
        if own.stream in rung or not rung:
            self._own_bell = Bell(own.stream, rung[own.stream][-1][0] if rung else b"0")
        return rung or None

    def interrupt_listening(self) -> None:
        self._ask("ring", self._own_bell.stream)

    def _ask(self, operation: str, *arguments: bytes | int) -> Any:
        with self._pool.borrow() as connection:
            return self._query(connection, operation, *arguments)


class Party:
    """Ranks of one node at a barrier. It has a session of its own, in which Redis notes that they passed."""

    def __init__(self, owner: ListeningBackend, name: bytes, size: int) -> None:
        self._owner, self._name, self._size = owner, name, size
        self._session = owner._idle_sessions.pop() if owner._idle_sessions else _new_session()
        self._number = next(owner._numbers)
        self.is_called = False

    def arrive(self, ranks: Collection[int]) -> Bell | None:
        """None once they have passed. Otherwise call it again when that rings, and after each round."""
        reply = self._call(ranks, math.ceil((backend._ROUND + backend._BARRIER_GRACE) * 1000))
        if reply[0] == b"ok":
            return None
        self.is_called = reply[2] == b"1"
        return Bell(backend._BARRIER + self._name + backend._WAKEUP, reply[1])

    def leave(self, ranks: Collection[int]) -> list[int] | None:
        """Who is missing; None if the party has passed after all."""
        return missing_at_barrier(self._call(ranks, 0), self._name, min(ranks), self._size)

    def close(self) -> None:
        self._owner._idle_sessions.append(self._session)

    def _call(self, ranks: Collection[int], stay: int) -> Any:
        owner = self._owner
        arguments = (backend._BARRIER + self._name, " ".join(map(str, ranks)), self._size, stay)

        def send(_: float, timeout: float) -> Any:
            request_id = (self._session, self._number, next(owner._numbers))
            return connection.run("barrier", 0, (*request_id, *arguments), timeout)

        with owner._pool.borrow() as connection:
            reply = owner._pool.exchange(connection, send)
        if stay:
            missing_at_barrier(reply, self._name, min(ranks), self._size)
        return reply


def _new_session() -> bytes:
    return NAMESPACE + b"session:" + os.urandom(16).hex().encode()
