"""Reads one of a rank's pipes, and passes its lines on."""

from __future__ import annotations

import asyncio
import os

from dlaunch.launcher.output.console import Console
from dlaunch.launcher.output.lines import LineSplitter

_READ = 1 << 16
# An unfinished line that has stood this long is shown, if it is a progress bar or could be a prompt.
_SETTLE = 0.05
_PROMPT_ENDINGS = (b") ", b": ", b"> ", b"? ", b"] ", b"$ ", b"# ", b":", b">", b"?")
# A leftover child can write for ever, so draining stops after what a pipe can hold.
_DRAIN_READS = 17


class RankStream:
    def __init__(
        self,
        console: Console,
        fd: int,
        stream: int,
        *,
        prefix: bytes,
        log: str,
        shown: bool,
        has_stdin: bool,
        excerpt_log: str = "",
        excerpts: tuple[bytes, ...] = (),
    ) -> None:
        self._console, self._fd, self._stream = console, fd, stream
        self._prefix, self._log, self._shown, self._has_stdin = prefix, log, shown, has_stdin
        self._excerpt_log, self._excerpts = excerpt_log, excerpts
        self._loop = asyncio.get_running_loop()
        self._splitter = LineSplitter()
        self._timer: asyncio.TimerHandle | None = None
        self._showing = False
        self.last_output = 0.0
        os.set_blocking(fd, False)
        self._resume()
        for path in filter(None, (log, excerpt_log)):
            console.log(path, b"")
        if has_stdin and console.is_terminal(stream):
            console.on_interrupted[stream] = self._show_unfinished_soon

    def tail(self) -> list[str]:
        return self._splitter.tail()

    def drain(self) -> None:
        for _ in range(_DRAIN_READS):
            if self._fd < 0 or not self._read():
                return

    def close(self) -> None:
        self.drain()
        self._finish()

    def prompt_was_answered(self) -> None:
        """The prompt stays on the screen above the answer, and is no part of the next line."""
        if self._showing and self._console.is_terminal(self._stream):
            self._showing = False
            self._splitter.finish()

    def _resume(self) -> None:
        if self._fd >= 0:
            self._loop.add_reader(self._fd, self._on_readable)

    def _on_readable(self) -> None:
        if self._console.is_congested(self._stream):
            # The rank blocks on its pipe, as it would with the slow reader itself.
            self._loop.remove_reader(self._fd)
            self._console.when_relieved(self._resume)
        else:
            self._read()

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, _READ)
        except BlockingIOError:
            return False
        if not data:
            self._finish()
            return False
        self.last_output = self._loop.time()
        self._emit(self._splitter.feed(data))
        self._show_unfinished_soon()
        return True

    def _emit(self, lines: list[bytes]) -> None:
        if lines and self._log:
            self._console.log(self._log, b"\n".join(lines) + b"\n")
        if self._excerpt_log:
            picked = (line for line in lines if any(text in line for text in self._excerpts))
            self._console.log(self._excerpt_log, b"".join(self._prefix + line + b"\n" for line in picked))
        if lines and self._shown:
            self._showing = False
            self._console.lines(self._stream, self, self._prefix, lines)

    def _show_unfinished_soon(self) -> None:
        if self._timer is None and self._shown and self._splitter.unfinished:
            self._timer = self._loop.call_later(_SETTLE, self._show_unfinished)

    def _show_unfinished(self) -> None:
        self._timer = None
        text = self._splitter.unfinished
        prompt = self._has_stdin and (
            self._console.is_terminal(self._stream) or text.endswith(_PROMPT_ENDINGS)
        )
        if text and (prompt or self._splitter.redrawing):
            self._showing = True
            self._console.open_line(self._stream, self, self._prefix + text)

    def _finish(self) -> None:
        if self._fd < 0:
            return
        self._loop.remove_reader(self._fd)
        os.close(self._fd)
        self._fd = -1
        if self._has_stdin:
            self._console.on_interrupted.pop(self._stream, None)
        self._emit(self._splitter.finish())
        for path in filter(None, (self._log, self._excerpt_log)):
            self._console.log(path, None)
