"""Reads the stacks of a CPython process from its memory, while it runs on and notices nothing.

py-spy does the same, but cannot be handed a descriptor, so it needs ptrace rights. What is read may be
changing: every pointer is checked, and a stack that does not hold together is read again.
"""

from __future__ import annotations

import bisect
import os
import struct
import sys
from collections.abc import Iterator, Mapping

from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.sampling.offers import Offer

RawStack = tuple[tuple[str, int, str], ...]  # file, line and function, the innermost first

_DEEPEST, _MOST_THREADS, _TRIES = 2000, 64, 5
_LONGEST_NAME, _LONGEST_TABLE, _CODES_KEPT = 1 << 12, 1 << 22, 1 << 12
_PAGE = 4096
_INIT_SHIM = "__init__"  # the "file" of a frame that 3.13 and later put beneath a constructor
_FIRST_C_OWNER = 3  # from it on, a frame only marks an entry from C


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
    (3, 15): _Layout((72,), struct.Struct("PP40xP10xB"), _CODE, 208, 40, 56),
}
VERSIONS = "CPython 3.10 to 3.15 with the GIL"
# From the runtime to the main interpreter, and from that to its youngest thread. Later versions list these.
_TO_THREADS = {(3, 10): (40, 8), (3, 11): (48, 16), (3, 12): (48, 72)}


class _Changed(Exception):
    """The process has moved on, or ended, between two reads."""


@dataclass(frozen=True)
class _Code:
    file: str
    function: str
    ends: list[int]  # of each run of instructions on one line, in bytes
    lines: list[int]


def _version(offer: Offer) -> tuple[int, int]:
    return offer.version >> 24, offer.version >> 16 & 0xFF


def can_read(offer: Offer) -> bool:
    return _version(offer) in _LAYOUTS


def is_there(offer: Offer) -> bool:
    """Not once the process has ended, or runs another program."""
    try:
        return bool(_read(offer, offer.code_type, 1))
    except _Changed:
        return False


def locate(offer: Offer, symbols: Mapping[bytes, int]) -> bool:
    """Fills in what the process would have offered, from the addresses that its interpreter exports."""
    try:
        runtime, offer.code_type = symbols[b"_PyRuntime"], symbols[b"PyCode_Type"]
        if b"Py_Version" in symbols:
            offer.version = _pointer(offer, symbols[b"Py_Version"])
        elif b"Py_NewRef" in symbols:
            offer.version = 0x030A0000
        # In a build without the GIL, objects have a longer header, and so the type's name lies elsewhere.
        if not can_read(offer) or _read(offer, _pointer(offer, offer.code_type + 24), 5) != b"code\0":
            return False
        listed = _pointer(offer, runtime + 40) + 8, _pointer(offer, runtime + 72)
        to_main, to_youngest = _TO_THREADS.get(_version(offer), listed)
        state = _pointer(offer, _pointer(offer, runtime + to_main) + to_youngest)
        for _ in range(_DEEPEST):
            offer.thread_state, state = state, _pointer(offer, state + 8)
            if not state:
                return True
    except (_Changed, KeyError):
        pass
    return False


class StackReader:
    def __init__(self, offer: Offer) -> None:
        self._offer, self._layout = offer, _LAYOUTS[_version(offer)]
        self._codes: dict[tuple[int, ...], _Code] = {}

    def main_thread(self) -> RawStack:
        """Empty once the process has ended, or runs another program."""
        return self._stack(self._offer.thread_state)

    def other_threads(self) -> Iterator[RawStack]:
        state = self._offer.thread_state  # the oldest, and each points to the next younger
        for _ in range(_MOST_THREADS):
            try:
                if not (state := _pointer(self._offer, state)):
                    return
            except _Changed:
                return
            yield self._stack(state)

    def _stack(self, thread_state: int) -> RawStack:
        for _ in range(_TRIES):
            try:
                places = [self._place(*frame) for frame in self._frames(thread_state)]
                return tuple(place for place in places if place[0] != _INIT_SHIM)
            except _Changed:
                continue
        return ()

    def _frames(self, address: int) -> list[tuple[int, int]]:
        """Each one's code and instruction. Whole pages are read, so that neighbours are of one moment."""
        layout = self._layout
        frames: list[tuple[int, int]] = []
        for offset in layout.to_frame:
            address = _pointer(self._offer, address + offset)
        start, block = 0, b""
        for _ in range(_DEEPEST):
            if not address:
                return frames
            if not start <= address <= start + len(block) - layout.frame.size:
                start = address - address % _PAGE
                block = _read(self._offer, start, address - start + layout.frame.size)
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
        header = layout.code.unpack(_read(self._offer, address, layout.code.size))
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
        size = _pointer(self._offer, address + 16)
        if size > _LONGEST_TABLE:
            raise _Changed
        return _read(self._offer, address + 32, size)

    def _text(self, address: int) -> str:
        length, state = struct.unpack("16xP8xB", _read(self._offer, address, 33))
        width, is_compact, is_ascii = state >> 2 & 7, state & 32, state & 64
        if width not in (1, 2, 4):
            raise _Changed
        start = address + (self._layout.ascii_text if is_ascii and is_compact else self._layout.other_text)
        if not is_compact:  # a subclass of str keeps its characters elsewhere
            start = _pointer(self._offer, start)
        data = _read(self._offer, start, min(length, _LONGEST_NAME) * width)
        return data.decode({1: "latin-1", 2: "utf-16", 4: "utf-32"}[width], "replace")


def _read(offer: Offer, address: int, size: int) -> bytes:
    try:
        data = os.pread(offer.memory, size, address)
    except (OSError, OverflowError):
        raise _Changed from None
    if len(data) < size:
        raise _Changed
    return data


def _pointer(offer: Offer, address: int) -> int:
    return int.from_bytes(_read(offer, address, 8), sys.byteorder)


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
