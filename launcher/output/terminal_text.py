"""One source's bytes as a terminal is to get them: behind a prefix that no progress bar overwrites. No I/O.

A row ends at a newline, or where the source moves the cursor to another row.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from dlaunch.launcher.output.lines import ESCAPE, MAX_LINE

_MOVE = rb"\x1b\[[0-9;]*[ABEFHdf]|\x1bM"
_ROW_END = re.compile(rb"(\n|%s)" % _MOVE)
_UP = re.compile(rb"\x1b\[(\d{0,4})[AF]")
_TO_MARGIN = re.compile(rb"\x1b\[[01]?G")
_REDRAWS = re.compile(rb"%s|%s" % (_MOVE, _TO_MARGIN.pattern))
_ERASURES = re.compile(rb"(?:\x1b\[[0-9;?]*[mhlKJ])*\x1b\[[012]?[KJ]")
_STYLE = re.compile(rb"\x1b\[[0-9;:]*m")
_MODE = re.compile(rb"\x1b\[\?(\d+)([hl])")
_STATE = re.compile(rb"%s|\x1b\[\?\d+[hl]" % _STYLE.pattern)
_PLAIN = (b"\x1b[0m", b"\x1b[m")
# Wrapping and the cursor are on; the other screen, the mouse and bracketed paste are off.
_USUAL_MODES = {b"7": b"h", b"25": b"h"} | dict.fromkeys(b"1 47 1000 1002 1003 1006 1049 2004".split(), b"l")
_FILLER = re.compile(r"([ #=*._\-\u2500-\u259f])\1{2,}")
_LONGEST_REPLAY = 4096


class TerminalText:
    def __init__(self, prefix: bytes) -> None:
        self._prefix, self._rest = prefix, b""
        self._rows_above = 0  # how many more the cursor has gone up to draw again, with the present one
        self._modes: dict[bytes, bytes] = {}
        self._style = _PLAIN[0]
        self.columns = 0
        self.is_edited = False  # the open row echoes keys, with moves that need all that came before

    def feed(self, data: bytes, is_repeat: Callable[[bytes], bool] | None = None) -> bytes:
        """The rows that are now whole."""
        data, rows = self._rest + data, b""
        if has_escapes := b"\x1b" in data:
            self._note_state(data)
        if self.is_edited and b"\n" in data:
            row, _, data = data.partition(b"\n")
            rows, self.is_edited = self._render(row) + b"\n", False
        if self.is_edited:
            rest = data
        elif is_repeat or self._is_live or b"\r" in data or (has_escapes and _REDRAWS.search(data)):
            *parts, rest = _ROW_END.split(_TO_MARGIN.sub(b"\r", data) if self._prefix else data)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            rows += b"".join(self._end(row, end) for row, end in pairs if not (is_repeat and is_repeat(row)))
        else:
            lines, newline, rest = data.rpartition(b"\n")
            if newline:
                rows += b"".join((self._prefix, lines.replace(b"\n", b"\n" + self._prefix), b"\n"))
        if len(rest) > _LONGEST_REPLAY or not self._is_verbatim:
            rest, self.is_edited = _last_frame(rest), False
        if len(rest) > MAX_LINE:
            rows, rest = rows + self._end(rest, b"\n"), b""
        self._rest = rest
        return rows

    @property
    def has_unfinished(self) -> bool:
        return bool(self._rest)

    @property
    def is_redrawing(self) -> bool:
        return b"\r" in self._rest or self._is_live

    def unfinished(self) -> bytes:
        return self._render(self._rest) if self._is_verbatim or _is_visible(self._rest) else b""

    def take_unfinished(self) -> bytes:
        rest, self._rest, self.is_edited = self._rest, b"", False
        return rest

    def finish(self) -> bytes:
        """The last row, and what undoes the modes and the colour that the source has left."""
        if _is_visible(self._rest):
            last = self._end(self._rest, b"\n")
        else:
            last = b"".join(_STATE.findall(self._rest)) if self._prefix else self._rest
        for mode, state in self._modes.items():
            if state != (usual := _USUAL_MODES.get(mode, state)):
                last += b"\x1b[?%s%s" % (mode, usual)
        last += b"" if self._style in _PLAIN else _PLAIN[0]
        self._rest, self._modes, self._style = b"", {}, _PLAIN[0]
        return last

    @property
    def _is_verbatim(self) -> bool:
        return self.is_edited or not self._prefix

    @property
    def _is_live(self) -> bool:
        """A display of several rows hides the cursor, or goes up to draw them again."""
        return self._rows_above > 0 or self._modes.get(b"25") == b"l"

    def _note_state(self, data: bytes) -> None:
        self._modes.update(_MODE.findall(data))
        if styles := _STYLE.findall(data, max(0, data.rfind(b"\x1b") - 256)):
            self._style = styles[-1]

    def _end(self, row: bytes, end: bytes) -> bytes:
        if end == b"\n":
            text = self._render(row, may_cut=False)
            self._rows_above = max(0, self._rows_above - 1)
            return text + end
        has_text = self._is_verbatim or _is_visible(row)
        text = self._render(row) if has_text else _last_frame(row).lstrip(b"\r")
        if up := _UP.fullmatch(end):
            self._rows_above = max(1, self._rows_above) + int(up[1] or 1)
        return text + end + (b"\r" if self._prefix else b"")

    def _render(self, row: bytes, *, may_cut: bool = True) -> bytes:
        prefix = self._prefix
        if self._is_verbatim:
            return prefix + row.replace(b"\r", b"\r" + prefix)
        frame = _last_frame(row)
        is_bar = frame.startswith(b"\r") or self._is_live or (may_cut and b"\r" in row)
        # The frames that are left out may have blanked a row that was drawn before.
        erasure = b"\x1b[K" if self._rows_above and b"\r" in row else b""
        frame = frame.replace(b"\r", b"")
        if is_bar and self.columns and len(prefix) + len(frame) >= self.columns:
            frame = _narrowed(frame, prefix, self.columns, may_cut=may_cut)
        erasures = _ERASURES.match(frame)
        at = erasures.end() if erasures else 0
        return erasure + frame[:at] + prefix + frame[at:]


def _is_visible(row: bytes) -> bool:
    return bool(ESCAPE.sub(b"", _last_frame(row)).strip())


def _last_frame(row: bytes) -> bytes:
    """A bar redraws after each carriage return. Of its earlier frames, only modes and the colour last."""
    if b"\r" not in row:
        return row
    frames = row.split(b"\r")
    last = next((at for at in reversed(range(len(frames))) if _STATE.sub(b"", frames[at])), 0)
    if last == 0:
        return row
    earlier = b"".join(frames[:last])
    modes = (b"\x1b[?%s%s" % each for each in dict(_MODE.findall(earlier)).items())
    styles = [style for style in _STYLE.findall(earlier)[-1:] if style not in _PLAIN]
    return b"".join((b"\r", *modes, *styles, b"\r".join(frames[last:])))


def _narrowed(frame: bytes, prefix: bytes, columns: int, *, may_cut: bool) -> bytes:
    """A bar fills the true width. Behind the prefix it would wrap, and leave a row behind with each frame."""
    from rich.cells import cell_len

    # Text and escapes take turns.
    parts = [part.decode(errors="surrogateescape") for part in re.split(b"(%s)" % ESCAPE.pattern, frame)]
    width = sum(map(cell_len, parts[::2]))
    if width > columns:  # it wraps without a prefix too
        return frame
    excess = width + cell_len(ESCAPE.sub(b"", prefix).decode(errors="replace")) - max(width, columns - 1)
    while excess > 0:
        runs = [(at, run) for at in range(0, len(parts), 2) for run in _FILLER.finditer(parts[at])]
        if not runs:
            break
        at, run = max(runs, key=lambda found: len(found[1][0]))
        parts[at], excess = parts[at][: run.start()] + parts[at][run.start() + 1 :], excess - 1
    if excess > 0 and not may_cut:
        return frame
    for at in reversed(range(0, len(parts), 2)):
        while excess > 0 and parts[at]:
            parts[at], excess = parts[at][:-1], excess - cell_len(parts[at][-1])
    return "".join(parts).encode(errors="surrogateescape")
