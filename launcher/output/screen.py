"""Merges many sources into one destination, so that no line is torn by another. No I/O."""

from __future__ import annotations

import re
from collections.abc import Sequence

_ERASE = b"\r\x1b[K"
# A source that has gone up has a display of several rows there, which it will draw again.
_ENDS_ABOVE, _ERASE_BELOW = re.compile(rb"\x1b\[\d*[AF]\r?\Z"), b"\r\x1b[J"
_BEFORE_FRAME = re.compile(rb"(?<=\r)(?=[^\r])")


class Screen:
    """One line at a time may stand open: a prompt or a progress bar. Methods return the bytes to write.

    When another source interrupts it, a terminal has it erased and a file has it ended. What came through
    `open_line` is then written again from its start, so that it appears whole. `append` repeats nothing.
    """

    def __init__(self, terminal: bool) -> None:
        self.terminal = terminal
        self._owner: object = None
        self._shown = b""

    def lines(self, source: object, prefix: bytes, lines: Sequence[bytes]) -> bytes:
        first = self._replace_open_line(source, prefix + lines[0])
        self._owner, self._shown = None, b""
        return (b"\n" + prefix).join([first, *lines[1:]]) + b"\n"

    def rows(self, source: object, data: bytes) -> bytes:
        """For a terminal. They have their prefixes, and end with a newline or a move of the cursor."""
        replacement = self._replace_open_line(source, data)
        self._owner, self._shown = None, b""
        if _ENDS_ABOVE.search(data, max(0, len(data) - 8)):
            self._owner = source
        return replacement

    def append(self, source: object, prefix: bytes, data: bytes) -> bytes:
        """All of `data`, which may begin and end within a line."""
        opening = b"" if self._owner is source else self._replace_open_line(source, prefix)
        self._owner, self._shown = None if data.endswith(b"\n") else source, b""
        if not prefix:
            return opening + data
        lines = data.removesuffix(b"\n").split(b"\n")
        if b"\r" in data:  # a progress bar that begins each frame with it would overwrite its prefix
            lines = [prefix.join(_BEFORE_FRAME.split(line)) if line[:1] == b"\r" else line for line in lines]
        return opening + (b"\n" + prefix).join(lines) + (b"" if self._owner else b"\n")

    def open_line(self, source: object, text: bytes) -> bytes:
        data = self._replace_open_line(source, text)
        self._owner, self._shown = (source, text) if text else (None, b"")
        return data

    def holds(self, source: object) -> bool:
        return self._owner is source

    def line_was_ended(self) -> None:
        """The terminal echoed the user's Enter."""
        self._owner, self._shown = None, b""

    def _replace_open_line(self, source: object, text: bytes) -> bytes:
        if self._owner is None:
            return text
        if self._owner is source and text.startswith(self._shown):
            return text[len(self._shown) :]
        if self.terminal:
            return (_ERASE if self._shown.strip(b"\r") else _ERASE_BELOW) + text
        return (b"\r" if self._owner is source else b"\n") + text
