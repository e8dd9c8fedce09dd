"""The wire format of torch's TCPStore, without sockets.

A request is one byte, its code, and then fields in the host's byte order. A string is a u64 length and its
bytes, and a list is a u64 count and its items. A reply has no header, and none can say that a request failed.
torch 2.4 has the codes up to CANCEL_WAIT, and later versions have only added to them.
"""

from __future__ import annotations

import struct
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from dlaunch.launcher import formatting
from dlaunch.store import limits
from dlaunch.store.errors import ProtocolError

MAGIC = 0x3C85F7CE
KEY_BYTES = 8 << 10  # as in torch's server
KEY_COUNT = 128 << 10  # likewise
VALUE_BYTES = limits.VALUE_BYTES
REQUEST_BYTES = 2 * VALUE_BYTES + 2 * KEY_BYTES  # compare_set carries two values

READY, NOT_READY = b"\0", b"\1"
STOP_WAITING, WAIT_CANCELED = b"\0", b"\1"

U32, I64, _U64 = struct.Struct("=I"), struct.Struct("=q"), struct.Struct("=Q")


class Code(IntEnum):
    VALIDATE = 0
    SET = 1
    COMPARE_SET = 2
    GET = 3
    ADD = 4
    CHECK = 5
    WAIT = 6
    NUM_KEYS = 7
    DELETE = 8
    APPEND = 9
    MULTI_GET = 10
    MULTI_SET = 11
    CANCEL_WAIT = 12
    PING = 13
    QUEUE_PUSH = 14
    QUEUE_POP = 15
    QUEUE_LEN = 16
    LIST_KEYS = 17
    BARRIER = 18


# k is a key, v a value, u a u32 and i an i64. After *, a count says how often the fields come.
LAYOUTS = {
    **dict.fromkeys((Code.NUM_KEYS, Code.CANCEL_WAIT, Code.LIST_KEYS), ""),
    **dict.fromkeys((Code.VALIDATE, Code.PING), "u"),
    **dict.fromkeys((Code.GET, Code.DELETE, Code.QUEUE_POP, Code.QUEUE_LEN), "k"),
    **dict.fromkeys((Code.SET, Code.APPEND, Code.QUEUE_PUSH), "kv"),
    **dict.fromkeys((Code.ADD, Code.BARRIER), "ki"),
    **dict.fromkeys((Code.CHECK, Code.WAIT, Code.MULTI_GET), "*k"),
    Code.COMPARE_SET: "kvv",
    Code.MULTI_SET: "*kv",
}

# Yields how many bytes it needs next, and is sent them.
_Reading = Generator[int, bytes, "Request"]


@dataclass
class Request:
    code: Code
    keys: list[bytes] = field(default_factory=list)
    values: list[bytes] = field(default_factory=list)
    number: int = 0


def string(data: bytes) -> bytes:
    return _U64.pack(len(data)) + data


def check_request(keys: Sequence[bytes]) -> bytes:
    """All that a client sends to learn whether the keys exist."""
    greeting = bytes([Code.VALIDATE]) + U32.pack(MAGIC)
    return b"".join([greeting, bytes([Code.CHECK]), _U64.pack(len(keys)), *map(string, keys)])


class Parser:
    """Of one connection. Half a request is a normal result; a bad one raises `ProtocolError`."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._reading = _read_request(is_first=True)
        self._needed = next(self._reading)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def request(self) -> Request | None:
        """Consume the next one, once it is whole. One over a limit is refused before its bytes have come."""
        while len(self._buffer) >= self._needed:
            with memoryview(self._buffer) as view:
                data = bytes(view[: self._needed])
            del self._buffer[: self._needed]
            try:
                self._needed = self._reading.send(data)
            except StopIteration as done:
                self._reading = _read_request(is_first=False)
                self._needed = next(self._reading)
                request: Request = done.value
                return request
        return None


def _read_request(*, is_first: bool) -> _Reading:
    (code,) = yield 1
    if code not in LAYOUTS or (is_first and code != Code.VALIDATE):
        raise ProtocolError(f"{code} is not the code of a request that torch's client would send here")
    request, layout, count, size = Request(Code(code)), LAYOUTS[Code(code)], 1, 0
    if layout.startswith("*"):
        (count,) = _U64.unpack((yield _U64.size))
        if count > KEY_COUNT:
            raise ProtocolError(f"it has {count:,} keys; the limit is {KEY_COUNT:,}")
    for kind in layout.lstrip("*") * count:
        if number := {"u": U32, "i": I64}.get(kind):
            (request.number,) = number.unpack((yield number.size))
            continue
        (length,) = _U64.unpack((yield _U64.size))
        size += length
        _check_size(*(("a key", KEY_BYTES) if kind == "k" else ("a value", VALUE_BYTES)), length)
        _check_size("it", REQUEST_BYTES, size)
        (request.keys if kind == "k" else request.values).append((yield length))
    if code == Code.VALIDATE and request.number != MAGIC:
        raise ProtocolError("it is not from torch's client")
    return request


def _check_size(what: str, limit: int, length: int) -> None:
    if length > limit:
        raise ProtocolError(f"{what} is {length:,} bytes long; the limit is {formatting.size(limit)}")
