"""Cuts a byte stream into lines and progress-bar frames. No I/O, and no decoding."""

from __future__ import annotations

import re
from collections import deque

MAX_LINE = 1 << 20
_TAIL_LINES = 40
_TAIL_WIDTH, _KEPT_WIDTH = 400, 4000  # without and with escapes
# Colours and moves; links and titles; character sets and the like.
ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0B]|[78=>M])")


class LineBuffer:
    """For a pipe or a file: every byte comes out, and an unfinished line only if it is taken or too long."""

    def __init__(self, *, splits: bool = False) -> None:
        self._splits = splits  # end a line that is too long, rather than leave it open
        self._held = bytearray()

    def feed(self, data: bytes) -> bytes:
        """At most MAX_LINE bytes at a time."""
        held = self._held
        held += data
        if self._splits and len(held) > MAX_LINE and held.find(b"\n", 0, MAX_LINE + 1) < 0:
            held[MAX_LINE:MAX_LINE] = b"\n"
        whole = held.rfind(b"\n") + 1
        return self.take(None if len(held) - whole > MAX_LINE else whole)

    def take(self, count: int | None = None) -> bytes:
        taken = bytes(self._held[:count])
        del self._held[:count]
        return taken


class LineSplitter:
    """The lines as a terminal would leave them, for their tail."""

    def __init__(self) -> None:
        self._rest = b""
        self._tail: deque[bytes] = deque(maxlen=_TAIL_LINES)

    def feed(self, data: bytes) -> list[bytes]:
        """The lines that are now whole, without their newlines."""
        *lines, rest = (self._rest + data).split(b"\n")
        # A bar redraws after each carriage return, so only its last frame counts.
        if (redraw := rest.rstrip(b"\r").rfind(b"\r")) > 0:
            rest = rest[redraw:]
        if len(rest) > MAX_LINE:
            whole = (len(rest) - 1) // MAX_LINE * MAX_LINE
            lines.append(rest[:whole])
            rest = rest[whole:]
        self._rest = rest
        if b"\r" in data or (lines and b"\r" in lines[0]):
            lines = [_last_frame(line) for line in lines]
        if lines and max(map(len, lines)) > MAX_LINE:
            lines = [line[at : at + MAX_LINE] for line in lines for at in range(0, len(line) or 1, MAX_LINE)]
        self._tail.extend(line[:_KEPT_WIDTH] for line in lines[-_TAIL_LINES:])
        return lines

    @property
    def unfinished(self) -> bytes:
        return _last_frame(self._rest)

    @property
    def redrawing(self) -> bool:
        return b"\r" in self._rest

    def finish(self) -> list[bytes]:
        return self.feed(b"\n") if self.unfinished else []

    def tail(self) -> list[str]:
        lines = [ESCAPE.sub(b"", line) for line in (*self._tail, self.unfinished[:_KEPT_WIDTH])]
        return [line[:_TAIL_WIDTH].decode(errors="replace") for line in lines if line.strip()]


def _last_frame(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]
