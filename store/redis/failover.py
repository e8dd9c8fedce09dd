"""Connections that follow the master through a failover.

Redis replicates after it has replied, and a deposed master serves on until it hears of its successor. So:
- A reply, even to a read, is handed on only once every replica that could be promoted has all that the master
  had done by then. Until then the request is open, and is repeated at a new master, where its session is too.
- A master without replicas cannot be made safe. Each client therefore counts its replies in Redis, and a
  master whose count is short has lost something that the client saw. Then the store is gone for that client.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import select
import ssl
import threading
import time
from collections.abc import Sequence
from typing import Any

import redis

from dlaunch.store import limits
from dlaunch.store.address import RedisSettings, StoreAddress
from dlaunch.store.connection import NoAnswer
from dlaunch.store.errors import StoreUnavailable, WritesLost
from dlaunch.store.pool import LEAST_TIMEOUT
from dlaunch.store.redis.connection import NAMESPACE, Argument, RedisConnection
from dlaunch.store.redis.sentinel import Master, Sentinels

# How old the Sentinels' word may be: while replicas confirm, while the master is silent, and otherwise.
# The last is less than Sentinel takes to promote a replica.
_WHILE_CONFIRMED, _WHILE_SILENT, _FRESH = 10.0, 2.0, 0.1
_WAIT_MS = 250
_LOOK_SECONDS = 1.0
# It writes in any case, since WAIT covers only what precedes the connection's last write.
# The deletion takes it past maxmemory, as in operations.lua.
_COUNT = """redis.call('DEL', KEYS[1] .. '\\255nothing')
local is_whole = tonumber(redis.call('GET', KEYS[1]) or 0) >= tonumber(ARGV[1])
local count = redis.call('INCRBY', KEYS[1], is_whole and 1 or 0)
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return is_whole and count or 0"""


class Confirmations:
    """How many replies one client has handed on, as counted under its key."""

    def __init__(self) -> None:
        self._key = NAMESPACE + b"client:" + os.urandom(16).hex().encode()
        self._count, self._at = 0, -math.inf

    @property
    def age(self) -> float:
        return time.monotonic() - self._at

    def command(self) -> Sequence[Argument]:
        """Its reply is the new count, or 0 if the server's is short."""
        if self.age > limits.SESSION_SECONDS / 2:  # the key may have expired
            self._count = 0
        return "EVAL", _COUNT, 1, self._key, self._count, int(limits.SESSION_SECONDS * 1000)

    def add(self, count: int) -> None:
        self._count, self._at = max(self._count, count), time.monotonic()


class MasterConnection(RedisConnection):
    RIGHTS = f"{RedisConnection.RIGHTS} +wait"

    def __init__(
        self,
        address: StoreAddress,
        settings: RedisSettings,
        tls: ssl.SSLContext | None,
        sentinels: Sentinels,
        confirmations: Confirmations,
        closed: threading.Event,
    ) -> None:
        super().__init__(address, settings, tls, closed)
        self._service, self._sentinels, self._confirmations = address, sentinels, confirmations

    def open(self, timeout: float) -> None:
        # A short try, since the master may be frozen, and the next may find its successor.
        master = self._sentinels.master(_FRESH, self._closed)
        self._address = self._service.of_server(master.host, master.port)
        super().open(min(timeout, LEAST_TIMEOUT))

    def _call(self, commands: Sequence[Sequence[Argument]], timeout: float) -> list[Any]:
        due = time.monotonic() + timeout
        try:
            replies = super()._call(commands, timeout)
            self._confirm(max(due, time.monotonic() + LEAST_TIMEOUT))
        except redis.TimeoutError:
            self._master(_FRESH)
            raise
        return replies

    def _confirm(self, due: float) -> None:
        wanted = self._master(_WHILE_CONFIRMED).replicas
        commands = [self._confirmations.command(), ("WAIT", wanted, _WAIT_MS)]
        count, have = super()._call(commands, due - time.monotonic())
        while have < (wanted := self._master(_WHILE_CONFIRMED if 0 < wanted <= have else _FRESH).replicas):
            if (left := due - time.monotonic()) <= 0:
                raise StoreUnavailable(
                    f"only {have} of {wanted} replicas follow the master {self._address}, so a failover "
                    "could undo what it does; check the replicas, and that most Sentinels are in reach",
                    "unreachable",
                )
            (have,) = super()._call([("WAIT", wanted, _WAIT_MS)], left + LEAST_TIMEOUT)
        if not count:
            raise WritesLost(f"the store at {self._service} has lost changes that it had confirmed")
        self._confirmations.add(count)

    def _send(self, pieces: Sequence[bytes], timeout: float) -> None:
        """A frozen master takes no more than the sockets hold, and redis-py would wait for it to the end."""
        assert self.socket
        due, allowed = time.monotonic() + timeout, self.socket.gettimeout()
        self.socket.setblocking(False)
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                try:
                    rest = rest[self.socket.send(rest) :]
                except (BlockingIOError, ssl.SSLWantWriteError):
                    self._await(select.POLLOUT, due)
                except ssl.SSLWantReadError:
                    self._await(select.POLLIN, due)
        self.socket.settimeout(allowed)

    def _read(self, timeout: float) -> Any:
        assert self.socket
        due = time.monotonic() + timeout
        # redis-py's own wait would swallow a TimeoutError from the script's alarm handler.
        while not self._client.can_read(0):
            self._await(select.POLLIN, due)
        self.socket.settimeout(LEAST_TIMEOUT)
        began = time.monotonic()
        try:
            return super()._read(timeout)
        except redis.TimeoutError:
            if time.monotonic() - began < LEAST_TIMEOUT:  # the script's own
                raise
            raise OSError(errno.ECONNRESET, "a reply broke off") from None
        finally:
            with contextlib.suppress(OSError):  # redis-py closes it after a failure
                self.socket.settimeout(max(timeout, LEAST_TIMEOUT))

    def _await(self, event: int, due: float) -> None:
        """For a while. A master that is frozen or deposed is as silent as one that has nothing to say."""
        assert self.socket
        poll = select.poll()
        poll.register(self.socket, event)
        if not poll.poll(1000 * max(0.0, min(due - time.monotonic(), _LOOK_SECONDS))):
            self._master(_WHILE_CONFIRMED if self._confirmations.age < _WHILE_SILENT else _WHILE_SILENT)
            if time.monotonic() >= due:
                raise NoAnswer(errno.ETIMEDOUT, "no answer")

    def _master(self, max_age: float) -> Master:
        """Raises as for a dropped connection if that is another server now."""
        master = self._sentinels.master(max_age, self._closed)
        if (master.host, master.port) != (self._address.host, self._address.port):
            raise OSError(errno.ECONNRESET, "the master has changed")
        return master
