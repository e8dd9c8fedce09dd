"""The TCP store's wire format, without sockets.

Each side first sends the line `dlaunch-store VERSION`. Frames follow, big-endian:

    u64 length of the fields | u8 code | u64 sequence number | fields, each a u32 length and its bytes

Numbers within fields are decimal text. A session has one request outstanding at a time. A connection is one
session, but a relay's has many: its channels, which the high bits of the sequence number tell apart.
"""

from __future__ import annotations

import hmac
import itertools
import struct
from collections.abc import Iterable, Sequence
from typing import Final, TypeVar

from dlaunch.store import limits
from dlaunch.store.errors import ProtocolError

VERSION = 1
HANDSHAKE_FRAME_BYTES = 256
REQUEST_FRAME_BYTES = 2 * limits.VALUE_BYTES + (64 << 10)  # compare_set carries two values
REPLY_FRAME_BYTES = 1 << 62  # a proven server sends only what was asked for
NONCE_BYTES = 16
RESERVE_MARK = b"\xffRSV"  # a session whose name begins so may use the reserve
RELAY_MARK = b"\xffRLY"  # and one whose name begins so has channels
CHANNEL_SHIFT = 40
REVISION = 1  # of a server that knows channels. It is the challenge's sequence number, which was 0 before.

_NAME = b"dlaunch-store "
_GREETING_BYTES = 32
_HEADER = struct.Struct("!QBQ")
_LENGTH = struct.Struct("!I")
_HEADER_BYTES = _HEADER.size
_pack_header, _unpack_header = _HEADER.pack, _HEADER.unpack_from
_pack_length, _unpack_length = _LENGTH.pack, _LENGTH.unpack_from
_pack_single = struct.Struct("!QBQI").pack  # a header and one length: most replies have one field, or none
_COPY_BYTES = 64 << 10
_LONGEST_MILLISECONDS = int(limits.WAIT_SECONDS + 1) * 1000  # the client rounds up

Frame = tuple[int, int, list[bytes]]  # code, sequence number, fields
_Bytes = TypeVar("_Bytes", bytes, memoryview)


class Code:
    """Plain integers, since looking up an Enum member is a measurable part of a request."""

    CHALLENGE: Final = 1  # server instance, server nonce, b"1" if it has a token
    PROOF: Final = 2  # client nonce, session, the client's proof
    WELCOME: Final = 3  # the server's proof
    DENIED: Final = 4

    # A request that can wait begins with its timeout in milliseconds.
    GET: Final = 16  # timeout, keys... -> values...
    WAIT: Final = 17  # timeout, keys...
    BARRIER: Final = (
        18  # timeout, name, ranks with spaces between, size; to a relay, how many are on the node
    )
    RECEIVE: Final = 19  # timeout, box, cursor -> cursor, messages...
    SET: Final = 20  # key, value
    ADD: Final = 21  # key, amount -> sum
    COMPARE_SET: Final = 22  # key, value, expected unless absent
    DELETE: Final = 23  # key -> b"1" if it existed
    POST: Final = 24  # box, message, box, message...
    PURGE: Final = 25  # prefix -> b"1" if more is left
    APPEND: Final = 26  # key, value
    KEYS: Final = 27  # prefix -> the rest of each key under it...
    # A relay sends these with the sequence number of a request that waits. If it is over, they do nothing.
    WITHDRAW: Final = 28  # nothing, for a wait that is to time out now; or ranks that leave a barrier
    ROLL_CALL: Final = 29  # a rank is about to give up on this barrier

    OK: Final = 64
    MISSING: Final = 65  # positions of keys, or ranks, as ranges: start, stop, start, stop...
    DIFFERS: Final = 66  # compare_set's refusal: the present value unless absent
    ERROR: Final = 67  # text
    WOKEN: Final = 68  # a relay's OK, after a wait: the microseconds that it lasted, values...
    UNAVAILABLE: Final = 69  # from a relay: reason, text
    # To a relay that waits at a barrier. Its reply is yet to come, unless no rank is left there.
    LEFT: Final = 70  # the ranks that it withdrew, then as MISSING
    CALLED: Final = 71  # there was a roll call, so it should hold back no rank


WAITING = frozenset((Code.GET, Code.WAIT, Code.BARRIER, Code.RECEIVE))


def greeting() -> bytes:
    # The line end makes HTTP and Redis servers answer, so a wrong port is found out at once.
    return b"%s%d\r\n" % (_NAME, VERSION)


def proof(token: str, role: bytes, *context: bytes) -> bytes:
    """Shows knowledge of the token. The role keeps one side's proof from serving as the other's."""
    return hmac.digest(token.encode("utf-8", "surrogatepass"), b"".join((role, *context)), "sha256")


def encode_ranks(ranks: Iterable[int]) -> bytes:
    return " ".join(map(str, ranks)).encode()


def decode_ranks(field: bytes) -> list[int]:
    return list(map(int, field.split()))


def gaps(present: Iterable[int], size: int) -> list[bytes]:
    """MISSING's fields: the ranges below `size` that the sorted `present` leaves out."""
    pairs = itertools.pairwise([-1, *present, size])
    return [b"%d" % edge for before, after in pairs if after > before + 1 for edge in (before + 1, after)]


def decode_gaps(fields: Sequence[bytes]) -> list[int]:
    ranges = map(range, map(int, fields[::2]), map(int, fields[1::2]))
    return [number for numbers in ranges for number in numbers]


def decode_timeout(milliseconds: bytes) -> float:
    span = int(milliseconds)
    if 0 <= span <= _LONGEST_MILLISECONDS:
        return span / 1000
    raise ValueError("the timeout is out of range")


def encode(code: int, sequence: int, fields: Sequence[bytes]) -> list[bytes]:
    """A frame as pieces to send in turn. Large fields are not copied: many clients can share one value."""
    if not fields:
        return [_pack_header(0, code, sequence)]
    if len(fields) == 1 and (size := len(fields[0])) < _COPY_BYTES:
        return [_pack_single(4 + size, code, sequence, size) + fields[0]]
    parts = [b""]
    length = 0
    for field in fields:
        size = len(field)
        parts.append(_pack_length(size))
        parts.append(field)
        length += 4 + size
    parts[0] = _pack_header(length, code, sequence)
    if length < _COPY_BYTES:
        return [b"".join(parts)]
    pieces: list[bytes] = []
    start = 0
    for index, part in enumerate(parts):
        if len(part) >= _COPY_BYTES:
            pieces += (b"".join(parts[start:index]), part)
            start = index + 1
    if start < len(parts):
        pieces.append(b"".join(parts[start:]))
    return pieces


def join_small(pieces: list[bytes]) -> list[bytes]:
    """Several frames' pieces, so that the small ones leave in one packet."""
    joined: list[bytes] = []
    for is_small, run in itertools.groupby(pieces, lambda piece: len(piece) < _COPY_BYTES):
        some = list(run)
        joined += [b"".join(some)] if is_small else some
    return joined


class Parser:
    """Takes bytes as they come. Half a frame is a normal result; a bad one raises `ProtocolError`."""

    __slots__ = ("_buffer", "limit")

    def __init__(self, limit: int = HANDSHAKE_FRAME_BYTES) -> None:
        self.limit = limit
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def pending(self) -> int:
        return len(self._buffer)

    def version(self) -> int | None:
        """Consume the peer's greeting, once it is whole."""
        line, ended, _ = bytes(self._buffer[:_GREETING_BYTES]).partition(b"\r\n")
        if not ended and len(line) < _GREETING_BYTES and _NAME.startswith(line[: len(_NAME)]):
            return None
        if not (ended and line.startswith(_NAME) and line[len(_NAME) :].isdigit()):
            raise ProtocolError(f"it said {line!r}")
        del self._buffer[: len(line) + 2]
        return int(line[len(_NAME) :])

    def frames(self, data: bytes) -> list[Frame]:
        """`feed`, and all frames that are whole then. One that comes whole and alone is not buffered."""
        if not self._buffer and len(data) >= _HEADER_BYTES:
            length, code, sequence = _unpack_header(data)
            end = _HEADER_BYTES + length
            if end == len(data) and length <= self.limit:
                return [(code, sequence, _split(data, end) if length else [])]
        self._buffer += data
        return list(iter(self.frame, None))

    def sole_frame(self, data: bytes) -> Frame | None:
        """The same, of a peer that must now await us."""
        if not (frames := self.frames(data)):
            return None
        if len(frames) > 1 or self._buffer:
            raise ProtocolError("a frame before the last was answered")
        return frames[0]

    def frame(self) -> Frame | None:
        """Consume the next frame, once it is whole. One over the limit is refused from its header alone."""
        buffer = self._buffer
        if len(buffer) < _HEADER_BYTES:
            return None
        length, code, sequence = _unpack_header(buffer)
        if length > self.limit:
            raise ProtocolError(f"a frame of {length} bytes is over the limit of {self.limit}")
        end = _HEADER_BYTES + length
        if len(buffer) < end:
            return None
        with memoryview(buffer) as view:
            fields = list(map(bytes, _split(view, end)))
        del buffer[:end]
        return code, sequence, fields


def _split(frame: _Bytes, end: int) -> list[_Bytes]:
    fields = []
    position = _HEADER_BYTES
    while (start := position + 4) <= end:
        position = start + _unpack_length(frame, position)[0]
        fields.append(frame[start:position])
    if position != end:
        raise ProtocolError("a frame's fields do not add up to its length")
    return fields
