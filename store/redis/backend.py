"""The store's contract in Redis: changes are scripts, and waits are blocking reads of streams."""

from __future__ import annotations

import contextlib
import functools
import math
import random
import re
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from dlaunch.store import errors, limits
from dlaunch.store.address import RedisSettings, StoreAddress
from dlaunch.store.backend import Backend, Missing
from dlaunch.store.errors import StoreError
from dlaunch.store.pool import Pool
from dlaunch.store.redis.connection import NAMESPACE, Argument, Full, RedisConnection, tls_context
from dlaunch.store.redis.failover import Confirmations, MasterConnection
from dlaunch.store.redis.sentinel import Sentinels

_VALUE, _BOX, _BARRIER = (NAMESPACE + kind for kind in (b"value:", b"box:", b"barrier:"))
_WAKEUP = b"\xffbell"  # after a key's name: the stream that wakes those who wait for it
_BOX_SECONDS = int(limits.BOX_UNREAD_SECONDS)
# A long wait is made of rounds, each of which renews the keys that serve it; see WAIT_MS in the script.
_ROUND = 30.0
# A rank that is this late for its next round at a barrier is taken for dead.
_BARRIER_GRACE = 10.0
_RENEWALS_PER_LIFETIME = 8  # so seven in a row may fail
# For the first renewal, since the keys may be old already, and after one that failed.
_RENEW_SOON = 5.0
_BATCH = 1000
_random = random.SystemRandom()  # the script's own seeded generator is left alone


class RedisBackend(Backend):
    def __init__(
        self, address: StoreAddress, settings: RedisSettings, timeout: float, *, reserve: bool
    ) -> None:
        self._address, self._lifetime, self._reserve = address, settings.expiry, reserve
        self._kept_prefixes: set[bytes] = set()
        self._kept_keys: set[bytes] = set()
        self._renewer: threading.Thread | None = None
        tls = tls_context(settings) if address.scheme.startswith("rediss") else None
        self._sentinels = Sentinels(address, settings, settings.sentinel, tls) if settings.sentinel else None
        make: Callable[[threading.Event], RedisConnection] = functools.partial(
            RedisConnection, address, settings, tls
        )
        if self._sentinels:
            make = functools.partial(
                MasterConnection, address, settings, tls, self._sentinels, Confirmations()
            )
        self._pool = Pool(address, timeout, make)

    def __str__(self) -> str:
        return str(self._address)

    def set(self, key: bytes, value: bytes) -> None:
        self._write("set", _VALUE + key, value)

    def get(self, keys: Sequence[bytes], timeout: float) -> list[bytes]:
        due, names = time.monotonic() + timeout, [_VALUE + key for key in keys]
        with self._pool.borrow() as connection:
            while None in (values := self._call(connection, ("MGET", *names)) if names else []):
                absent = [place for place, value in enumerate(values) if value is None]
                if time.monotonic() >= due:
                    raise Missing(absent)
                self._await_each(connection, [names[place] for place in absent], due)
        return values

    def wait(self, keys: Sequence[bytes], timeout: float) -> None:
        due, names = time.monotonic() + timeout, [_VALUE + key for key in keys]
        with self._pool.borrow() as connection:
            while absent := self._query(connection, "absent", 0, *names)[1:]:
                if time.monotonic() >= due:
                    raise Missing(absent)
                self._await_each(connection, [names[place] for place in absent], due)

    def add(self, key: bytes, amount: int) -> int:
        status, *details = self._write("add", _VALUE + key, amount)
        if status == b"text":
            raise errors.not_a_counter(key, details[0])
        if status == b"overflow":
            raise errors.overflow(key)
        return int(details[0])

    def compare_set(self, key: bytes, expected: bytes | None, value: bytes) -> bytes | None:
        fields = (value,) if expected is None else (value, expected)
        status, present = self._write("compare_set", _VALUE + key, *fields)
        return value if status == b"ok" else present

    def append(self, key: bytes, value: bytes) -> None:
        if self._write("append", _VALUE + key, value, limits.VALUE_BYTES)[0] == b"long":
            raise errors.too_long(key)

    def keys(self, prefix: bytes) -> list[bytes]:
        found, after, start = [], b"", _VALUE + prefix
        with self._pool.borrow() as connection:
            while True:
                after, *names = self._query(connection, "keys", start, after)
                found += [name[len(start) :] for name in names]
                if not after:
                    return found

    def delete(self, key: bytes) -> bool:
        self._kept_keys.discard(key)
        return bool(int(self._change("delete", _VALUE + key)[1]))

    def barrier(self, name: bytes, rank: int, size: int, timeout: float) -> None:
        due, key = time.monotonic() + timeout, _BARRIER + name
        with self._pool.borrow() as connection:

            def arrive(_: float, reply_timeout: float) -> Any:
                left = min(due - time.monotonic(), _ROUND)
                stay = math.ceil((left + _BARRIER_GRACE) * 1000) if left > 0 else 0
                return connection.change("barrier", 0, (key, rank, size, stay), reply_timeout)

            try:
                while (reply := self._pool.exchange(connection, arrive))[0] == b"wait":
                    self._await_wakeup(connection, key, reply[1], due)
            except StoreError:
                raise
            except BaseException:  # Ctrl-C: Redis would go on counting this rank as present
                connection.close()
                with contextlib.suppress(StoreError, OSError):
                    connection.open(1.0)
                    connection.change("barrier", 0, (key, rank, size, 0), 1.0)
                raise
        if (missing := missing_at_barrier(reply, name, rank, size)) is not None:
            raise Missing(missing)

    def post(self, messages: Sequence[tuple[bytes, bytes]]) -> None:
        fields = [field for box, message in messages for field in (_BOX + box, message)]
        self._write("post", limits.BOX_MESSAGES, *fields, lifetime=_BOX_SECONDS)

    def receive(self, box: bytes, cursor: str, timeout: float) -> tuple[str, list[bytes]]:
        if not (match := re.fullmatch(r"(\d{1,19})-(\d{1,19})", cursor or "0-0", re.ASCII)):
            raise errors.foreign_cursor(cursor)
        due, key = time.monotonic() + timeout, _BOX + box
        tidy = (("XTRIM", key, "MINID", f"{match[1]}-{int(match[2]) + 1}"), ("EXPIRE", key, _BOX_SECONDS))
        with self._pool.borrow() as connection:
            while not (entries := self._read(connection, key, match[0], due, tidy)):
                if time.monotonic() >= due:
                    return cursor, []
        return entries[-1][0].decode(), [fields[1] for _, fields in entries]

    def purge(self, prefix: bytes) -> bool:
        return bool(self._change("purge", prefix)[1])

    def keep(self, name: bytes, *, is_prefix: bool) -> None:
        (self._kept_prefixes if is_prefix else self._kept_keys).add(name)
        if self._renewer is None or not self._renewer.is_alive():  # a fork leaves threads behind
            args = (weakref.ref(self), self._lifetime / _RENEWALS_PER_LIFETIME, self._pool.closed)
            self._renewer = threading.Thread(target=_renew, args=args, name="dlaunch-renewal", daemon=True)
            self._renewer.start()

    def renew(self, turn: float) -> None:
        """Give all that is kept a full lifetime, except prefixes that got one in the last `turn` seconds."""
        names = [_VALUE + key for key in self._kept_keys.copy()]
        with self._pool.borrow() as connection:
            for start in range(0, len(names), _BATCH):
                self._query(connection, "renew_keys", *names[start : start + _BATCH])
            for prefix in self._kept_prefixes.copy():
                after, turn_ms = b"", int(turn * 1000)
                while after := self._query(connection, "renew_prefix", _VALUE + prefix, after, turn_ms):
                    pass

    def addresses(self) -> tuple[str, str]:
        return self._pool.addresses

    def failover_seconds(self) -> float:
        return self._sentinels.master(math.inf, self._pool.closed).failover_seconds if self._sentinels else 0

    def close(self) -> None:
        self._pool.close()

    def _await_each(self, connection: RedisConnection, names: list[bytes], due: float) -> None:
        """Until each key has been seen, or `due`.

        We listen for one, chosen at random, and then look at the rest again. In whatever order they
        come, half have come by then on average, so n keys cost about log n rounds.
        """
        names = _random.sample(names, len(names))
        while time.monotonic() < due and (found := self._query(connection, "absent", 1, *names)):
            names = [names[place] for place in found[1:]]
            self._await_wakeup(connection, names[0], found[0], due)

    def _await_wakeup(self, connection: RedisConnection, key: bytes, position: bytes, due: float) -> None:
        self._read(connection, key + _WAKEUP, position, due, once=True)

    def _read(
        self,
        connection: RedisConnection,
        stream: bytes,
        position: Argument,
        due: float,
        first: Sequence[Sequence[Argument]] = (),
        *,
        once: bool = False,
    ) -> list[Any]:
        """The entries after `position`, or none after one round. With `once`, a reconnection ends it too."""
        sent = False

        def read(left: float, timeout: float) -> Any:
            nonlocal sent
            if sent and once:  # a Redis that restarted has lost the stream, and would not write to it
                return None
            sent = True
            block = ("BLOCK", math.ceil(left * 1000)) if left > 0 else ()
            command = ("XREAD", "COUNT", _BATCH, *block, "STREAMS", stream, position)
            return connection.call([*first, command], timeout)

        streams = self._pool.exchange(connection, read, max(0.0, min(due - time.monotonic(), _ROUND)))
        return streams[0][1] if streams else []

    def _call(self, connection: RedisConnection, command: Sequence[Argument]) -> list[Any]:
        return self._pool.exchange(connection, lambda _, timeout: list(connection.call([command], timeout)))

    def _query(self, connection: RedisConnection, operation: str, *arguments: Argument) -> Any:
        send = functools.partial(connection.run, operation, self._lifetime, arguments)
        return self._pool.exchange(connection, lambda _, timeout: send(timeout))

    def _write(self, operation: str, *arguments: Argument, lifetime: int = 0) -> Any:
        """A change that takes room. What is being purged does not count against it."""
        change = functools.partial(self._change, operation + ("" if self._reserve else "?"), *arguments)
        try:
            return change(lifetime=lifetime)
        except Full:
            with self._pool.borrow() as connection:
                while self._query(connection, "make_room"):
                    pass
        return change(lifetime=lifetime)

    def _change(self, operation: str, *arguments: Argument, lifetime: int = 0) -> Any:
        with self._pool.borrow() as connection:
            send = functools.partial(connection.change, operation, lifetime or self._lifetime, arguments)
            return self._pool.exchange(connection, lambda _, timeout: send(timeout))


def missing_at_barrier(reply: Sequence[Any], name: bytes, rank: int, size: int) -> list[int] | None:
    """None unless the script's reply is to a rank that has left."""
    if reply[0] == b"size":
        raise errors.other_size(name, rank, size, int(reply[1]))
    if reply[0] == b"twice":
        raise errors.rank_twice(name, int(reply[1]))
    if reply[0] != b"late":
        return None
    arrived = {int(field) for field in reply[1] if field.isdigit()}
    return [number for number in range(size) if number not in arrived]


def _renew(reference: weakref.ref[RedisBackend], interval: float, closed: threading.Event) -> None:
    """Keep alive, for as long as a client is open, the keys that it may still need."""
    pause = soon = min(_RENEW_SOON, interval)
    while not closed.wait(pause) and (backend := reference()):
        try:
            backend.renew(interval / 2)
            pause = interval
        except StoreError:  # whoever uses the store is told by their own requests
            pause = soon
        del backend  # a store that was dropped without `close` can be collected
