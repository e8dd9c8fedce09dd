"""What a prober and a listener say to each other.

The listener sends GREETING and a nonce, the prober its proof, the listener YES. Each PING is then answered
with the time. BULK and a request end the exchange: after another YES the prober sends zeros until the report.
"""

from __future__ import annotations

import socket
import struct
import time

from dlaunch.store.tcp import protocol

GREETING = b"dlaunch-link-1\n"
NONCE_SIZE, PROOF_SIZE = 16, 32
YES, PING, BULK = b"Y", b"P", b"B"

TIME = struct.Struct("!d")
REQUEST = struct.Struct("!III")  # most bytes; milliseconds to measure for; milliseconds to wait for a byte
REPORT = struct.Struct("!Qd")  # bytes that arrived, and in how many seconds

MOST_PINGS = 16
MOST_BYTES = 256 << 20
CHUNK_SIZE = 1 << 20


def proof(secret: str, nonce: bytes) -> bytes:
    return protocol.proof(secret, GREETING, nonce)


def limit_wait(connection: socket.socket, deadline: float) -> None:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError
    connection.settimeout(left)


def receive(connection: socket.socket, size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        limit_wait(connection, deadline)
        part = connection.recv(size - len(data))
        if not part:
            raise ConnectionResetError("the other end closed the connection")
        data += part
    return data
