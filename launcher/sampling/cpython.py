"""Reads the stacks of a CPython process from its memory, while it runs on and notices nothing.

py-spy does the same, but cannot be handed a descriptor, so it needs ptrace rights. What is read may be
changing: every pointer is checked, and a stack that does not hold together is read again.
"""

from __future__ import annotations

import bisect
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from dlaunch.launcher.sampling.offers import Offer

RawStack = tuple[tuple[str, int, str], ...]  # file, line and function, the innermost first

_DEEPEST, _MOST_THREADS, _TRIES = 2000, 64, 5
_LONGEST_NAME, _LONGEST_TABLE, _CODES_KEPT = 1 << 12, 1 << 22, 1 << 12
_PAGE = 4096
_FIRST_C_OWNER = 3  # from it on, a frame only marks an entry from C
_word = struct.Struct("P").unpack_from


@dataclass(frozen=True)
class _Layout:
    """Offsets in CPython's structures, on 64 bits. They are fixed within a minor version."""

    to_frame: tuple[int, ...]  # the pointers to follow from a thread's state
    frame: struct.Struct  # its code, its caller and its instruction; from 3.12 also its owner
    code: struct.Struct  # its type, size, first line, file, name and line table
    instructions: int  # where a code object holds them; 0 if a frame has an index instead of a pointer
    ascii_text: int
    other_text: int


_CODE = struct.Struct("8xPq44xi40xPP8xP")
_LAYOUTS = {
    (3, 10): _Layout((24,), struct.Struct("24xPP56xi"), struct.Struct("8xPq16xi60xPPP"), 0, 48, 72),
    (3, 11): _Layout((56, 8), struct.Struct("32xP8xPP"), struct.Struct("8xPq48xi36xPP8xP"), 184, 48, 72),
    (3, 12): _Layout((56, 0), struct.Struct("PP40xP6xB"), _CODE, 192, 40, 56),
    (3, 13): _Layout((72,), struct.Struct("PP40xP6xB"), _CODE, 200, 40, 56),
    (3, 14): _Layout((72,), struct.Struct("PP40xP10xB"), _CODE, 208, 40, 56),
}


class _Changed(Exception):
    """The process has moved on, or ended, between two reads."""


@dataclass(frozen=True)
class _Code:
    file: str
    function: str
    ends: list[int]  # of each run of instructions on one line, in bytes
    lines: list[int]


def _layout(offer: Offer) -> _Layout | None:
    return _LAYOUTS.get((offer.version >> 24, offer.version >> 16 & 0xFF))


def can_read(offer: Offer) -> bool:
    return _layout(offer) is not None


class StackReader:
    def __init__(self, offer: Offer) -> None:
        layout = _layout(offer)
        assert layout, "see can_read"
        self._offer, self._layout = offer, layout
        self._codes: dict[tuple[int, ...], _Code] = {}

    def is_there(self) -> bool:
        try:
            return bool(self._read(self._offer.code_type, 1))
        except _Changed:
            return False

    def main_thread(self) -> RawStack:
        """Empty once the process has ended, or runs another program."""
        return self._stack(self._offer.thread_state)

    def other_threads(self) -> Iterator[RawStack]:
        state = self._offer.thread_state  # the oldest, and each points to the next younger
        for _ in range(_MOST_THREADS):
            try:
                if not (state := _word(self._read(state, 8))[0]):
                    return
            except _Changed:
                return
            yield self._stack(state)

    def _stack(self, thread_state: int) -> RawStack:
        for _ in range(_TRIES):
            try:
                return tuple(self._place(*frame) for frame in self._frames(thread_state))
            except _Changed:
                continue
        return ()

    def _frames(self, address: int) -> list[tuple[int, int]]:
        """Each one's code and instruction. Whole pages are read, so that neighbours are of one moment."""
        layout = self._layout
        frames: list[tuple[int, int]] = []
        for offset in layout.to_frame:
            address = _word(self._read(address + offset, 8))[0]
        start, block = 0, b""
        for _ in range(_DEEPEST):
            if not address:
                return frames
            if not start <= address <= start + len(block) - layout.frame.size:
                start = address - address % _PAGE
                block = self._read(start, address - start + layout.frame.size)
            code, address, instruction, *owner = layout.frame.unpack_from(block, address - start)
            if not layout.instructions:
                frames.append((address, 2 * instruction))
                address = code  # 3.10 has the two the other way round
            elif not owner or owner[0] < _FIRST_C_OWNER:
                code &= ~1  # a tag, from 3.14
                frames.append((code, instruction - code - layout.instructions))
        return frames

    def _place(self, address: int, offset: int) -> tuple[str, int, str]:
        layout = self._layout
        header = layout.code.unpack(self._read(address, layout.code.size))
        kind, size, first_line, file, name, table = header
        if kind != self._offer.code_type or (layout.instructions and not -2 <= offset <= 2 * size):
            raise _Changed
        if (code := self._codes.get(header)) is None:
            if len(self._codes) >= _CODES_KEPT:
                self._codes.clear()
            runs = list((_runs if layout.instructions else _runs_310)(self._bytes(table), first_line))
            ends, lines = [end for end, _ in runs], [line for _, line in runs]
            code = self._codes[header] = _Code(self._text(file), self._text(name), ends, [*lines, first_line])
        return code.file, code.lines[bisect.bisect_right(code.ends, offset)], code.function

    def _bytes(self, address: int) -> bytes:
        size = _word(self._read(address + 16, 8))[0]
        if size > _LONGEST_TABLE:
            raise _Changed
        return self._read(address + 32, size)

    def _text(self, address: int) -> str:
        length, state = struct.unpack("16xP8xB", self._read(address, 33))
        width, is_compact, is_ascii = state >> 2 & 7, state & 32, state & 64
        if width not in (1, 2, 4):
            raise _Changed
        start = address + (self._layout.ascii_text if is_ascii and is_compact else self._layout.other_text)
        if not is_compact:  # a subclass of str keeps its characters elsewhere
            start = _word(self._read(start, 8))[0]
        data = self._read(start, min(length, _LONGEST_NAME) * width)
        return data.decode({1: "latin-1", 2: "utf-16", 4: "utf-32"}[width], "replace")

    def _read(self, address: int, size: int) -> bytes:
        try:
            data = os.pread(self._offer.memory, size, address)
        except (OSError, OverflowError):
            raise _Changed from None
        if len(data) < size:
            raise _Changed
        return data


def _runs(table: bytes, line: int) -> Iterator[tuple[int, int]]:
    """See InternalDocs/code_objects.md in CPython. Only an entry's first byte has its top bit set."""
    end = 0
    for at, first in enumerate(table):
        if first & 128:
            form, before = first >> 3 & 15, line
            if form in (13, 14):
                line += _signed_varint(table[at + 1 : at + 7])
            elif form in (11, 12):
                line += form - 10
            if line != before:
                yield end, before
            end += 2 * ((first & 7) + 1)
    yield end, line


def _signed_varint(data: bytes) -> int:
    value = 0
    for position, byte in enumerate(data):
        value |= (byte & 63) << 6 * position
        if not byte & 64:
            break
    return -(value >> 1) if value & 1 else value >> 1


def _runs_310(table: bytes, line: int) -> Iterator[tuple[int, int]]:
    end = 0
    for length, step in struct.iter_unpack("Bb", table[: len(table) & ~1]):
        end, line = end + length, line + (0 if step == -128 else step)
        yield end, line
