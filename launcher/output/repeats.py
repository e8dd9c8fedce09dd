"""Spares the console a traceback that another rank has just shown. No I/O."""

from __future__ import annotations

import re

from dlaunch.launcher.output.lines import ESCAPE

_TORCH_PREFIX = re.compile(rb"^\[rank\d+\]: ?")
_HEADER = "Traceback (most recent call last):"


def frames_of(traceback: str) -> tuple[str, ...]:
    """All lines before the last message, which may differ between ranks that failed in the same way."""
    lines = traceback.rstrip("\n").split("\n")
    start = len(lines) - lines[::-1].index(_HEADER) if _HEADER in lines else len(lines)
    end = next((at for at in range(start, len(lines)) if not lines[at].startswith("  ")), 0)
    return tuple(lines[:end])


class RepeatedTraceback:
    """Picks those lines out of a rank's stream, once."""

    def __init__(self, frames: tuple[str, ...]) -> None:
        self._due = [line.encode(errors="backslashreplace") for line in reversed(frames)]
        self._has_begun = False

    def __call__(self, line: bytes) -> bool:
        text = _TORCH_PREFIX.sub(b"", ESCAPE.sub(b"", line).rstrip(b"\r\n"))
        if self._due and text == self._due[-1]:
            self._has_begun = True
            self._due.pop()
            return True
        # The interpreter and the traceback module do not always underline alike.
        if self._has_begun and self._due and not self._due[-1].strip(b" ~^"):
            self._due.pop()
            return self(line)
        return self._has_begun and bool(self._due) and not text.strip(b" ~^")
