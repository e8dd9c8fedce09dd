"""A node's output as one run of bytes: each read from a rank's stream, behind a header. No I/O.

A chunk has the same offset in memory, on disk and in a reader's requests. Later releases must read the files.
"""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

# A chunk's flags. Without any, it is from stdout. Without data, its stream has closed within a line.
IS_STDERR = 1
CONTINUES = 2  # a line that an earlier chunk began
IS_HIDDEN = 4  # the job's options keep it off the console
IS_OWN = 8  # whole lines of dlaunch's
IS_LAST = 16  # the node has ended

MAX_DATA = 64 << 10
MAX_NAME = 1 << 10  # of a label or a prefix
LEAST_PAGE = 2 * MAX_DATA  # holds any chunk
_FORMAT = 0xD1
_HEADER = struct.Struct("<BBidHHI")


class Chunk(NamedTuple):
    attempt: int  # -1 before the first
    seconds: float  # since then. Hosts share no clock, but they begin an attempt together.
    flags: int
    label: bytes = b""  # of the rank, if it is from one
    prefix: bytes = b""
    data: bytes = b""

    def encode(self) -> bytes:
        return self.head() + self.data

    def head(self) -> bytes:
        """All that comes before the data."""
        attempt, seconds, flags, label, prefix, data = self
        header = _HEADER.pack(_FORMAT, flags, attempt, seconds, len(label), len(prefix), len(data))
        return header + label + prefix


class Page(NamedTuple):
    """What a read from some offset has found."""

    start: int  # later than that offset, if output has been dropped
    next: int
    end: int  # of all that there is so far
    chunks: list[Chunk]

    @classmethod
    def of(cls, start: int, data: bytes, end: int, rank: str = "") -> Page:
        chunks, used = decode(data)
        if rank:
            chunks = [
                each for each in chunks if each.flags & IS_LAST or is_chosen(os.fsdecode(each.label), rank)
            ]
        return cls(start, start + used, end, chunks)


def is_chosen(label: str, rank: str) -> bool:
    """By `--rank`, which may also name a whole role."""
    return not rank or rank in (label, label.partition(":")[0])


def decode(data: bytes) -> tuple[list[Chunk], int]:
    """Those that are whole, and how many bytes they take."""
    chunks, at = [], 0
    while at + _HEADER.size <= len(data):
        mark, flags, attempt, seconds, label_size, prefix_size, size = _HEADER.unpack_from(data, at)
        label = at + _HEADER.size
        prefix = label + label_size
        start = prefix + prefix_size
        if mark != _FORMAT or start + size > len(data) or not seconds >= 0:  # nor NaN
            break
        at = start + size
        chunks.append(Chunk(attempt, seconds, flags, data[label:prefix], data[prefix:start], data[start:at]))
    return chunks, at
