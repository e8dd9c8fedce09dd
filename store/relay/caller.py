"""Which rank a request comes from. That decides only when it is sent on, and never its result."""

from __future__ import annotations

import struct
import zlib
from typing import NamedTuple

_MARK = struct.Struct("!xIHH")  # the first byte keeps it apart from the protocol's own marks


class Caller(NamedTuple):
    world: int  # any 32 bits that tell it from the node's other worlds
    local_rank: int
    local_size: int

    @property
    def session_mark(self) -> bytes:
        return _MARK.pack(*self)

    @classmethod
    def of_session(cls, name: bytes) -> Caller | None:
        caller = cls(*_MARK.unpack_from(name))
        return caller if not name[0] and caller.local_rank < caller.local_size else None


class RelayAccess(NamedTuple):
    """What an agent tells one rank, as numbers."""

    port: int
    world: int
    local_rank: int
    local_size: int
    first_rank: int  # of this node, in the world
    world_size: int

    def __str__(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> RelayAccess:
        return cls(*map(int, text.split()))


def world_id(key_prefix: str) -> int:
    return zlib.crc32(key_prefix.encode(errors="replace"))
