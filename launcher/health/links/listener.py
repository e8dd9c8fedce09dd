"""Answers the probes of other hosts, on a port that the kernel picks."""

from __future__ import annotations

import contextlib
import hmac
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from dlaunch.launcher.health.links import wire
from dlaunch.store import net

_MOST_UNAUTHENTICATED = 128
_CONNECTION_TIMEOUT = 20.0


@dataclass
class _Challenge:
    expected: bytes
    deadline: float
    received: bytes = b""


class Listener:
    """Serves from its own threads until closed. Only a peer that proves the secret is given a thread."""

    def __init__(self, secret: str, clock: Callable[[], float] = time.time) -> None:
        self._secret, self._clock = secret, clock
        self._socket = net.listen("", 0)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._closing, self._closer = socket.socketpair()
        self._unauthenticated: dict[socket.socket, _Challenge] = {}  # the oldest first
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._selector.register(self._closing, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._loop, name="link-listener", daemon=True)
        self._thread.start()

    def __enter__(self) -> Listener:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._closer, contextlib.suppress(OSError):
            self._closer.send(b".")  # closing alone wakes nobody if a forked child holds a copy
            self._thread.join()

    def _loop(self) -> None:
        with self._socket, self._closing, self._selector:
            while True:
                ready = [key.fileobj for key, _ in self._selector.select(1.0)]
                if self._closing in ready:
                    break
                for connection, challenge in list(self._unauthenticated.items()):
                    if connection in ready:
                        self._read_proof(connection, challenge)
                    elif time.monotonic() > challenge.deadline:
                        self._forget(connection).close()
                if self._socket in ready:
                    self._accept()
            for connection in self._unauthenticated:
                connection.close()

    def _accept(self) -> None:
        if len(self._unauthenticated) >= _MOST_UNAUTHENTICATED:
            self._forget(next(iter(self._unauthenticated))).close()
        try:
            connection, _ = self._socket.accept()
        except OSError:
            time.sleep(0.01)  # out of descriptors, the socket stays readable
            return
        nonce = os.urandom(wire.NONCE_SIZE)
        self._unauthenticated[connection] = _Challenge(
            wire.proof(self._secret, nonce), time.monotonic() + _CONNECTION_TIMEOUT
        )
        self._selector.register(connection, selectors.EVENT_READ)
        with contextlib.suppress(OSError):  # the next read finds it closed
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.send(wire.GREETING + nonce)

    def _read_proof(self, connection: socket.socket, challenge: _Challenge) -> None:
        try:
            part = connection.recv(wire.PROOF_SIZE - len(challenge.received))
        except OSError:
            part = b""
        challenge.received += part
        if part and len(challenge.received) < wire.PROOF_SIZE:
            return
        self._forget(connection)
        if hmac.compare_digest(challenge.received, challenge.expected):
            threading.Thread(target=self._serve, args=(connection,), name="link-probe", daemon=True).start()
        else:
            connection.close()

    def _forget(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._unauthenticated[connection]
        return connection

    def _serve(self, connection: socket.socket) -> None:
        deadline = time.monotonic() + _CONNECTION_TIMEOUT
        with connection, contextlib.suppress(OSError):
            connection.sendall(wire.YES)
            for _ in range(wire.MOST_PINGS + 1):
                word = wire.receive(connection, 1, deadline)
                if word != wire.PING:
                    break
                connection.sendall(wire.TIME.pack(self._clock()))
            if word == wire.BULK:
                _count_bytes(connection, deadline)


def _count_bytes(connection: socket.socket, deadline: float) -> None:
    most, window, timeout = wire.REQUEST.unpack(wire.receive(connection, wire.REQUEST.size, deadline))
    most = min(most, wire.MOST_BYTES)
    buffer = bytearray(min(most, wire.CHUNK_SIZE) or 1)
    start, arrived = time.monotonic(), 0
    connection.sendall(wire.YES)
    with contextlib.suppress(TimeoutError):
        while arrived < most:
            wire.limit_wait(connection, min(deadline, start + (window if arrived else timeout) / 1000))
            size = connection.recv_into(buffer)
            if not size:
                return
            arrived += size
    wire.limit_wait(connection, deadline)
    connection.sendall(wire.REPORT.pack(arrived, time.monotonic() - start))
    # Closing with bytes unread sends a reset, which could overtake the report.
    while arrived <= most and (size := connection.recv_into(buffer)):
        arrived += size
        wire.limit_wait(connection, deadline)
