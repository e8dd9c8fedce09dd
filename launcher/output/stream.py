"""Reads one of a rank's pipes, and passes its lines on."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable

from dlaunch.launcher.output.console import Console
from dlaunch.launcher.output.lines import LineBuffer, LineSplitter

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
        self._is_exact = stream not in console.reaches_terminal
        self._for_console, self._for_logs = LineBuffer(splits=bool(prefix)), LineBuffer()
        self._source = object()  # the console remembers it for as long as its last line is open
        self._timer: asyncio.TimerHandle | None = None
        self._showing = False
        self.last_output = 0.0
        self.is_repeat: Callable[[bytes], bool] | None = None  # of a line that the console is spared
        os.set_blocking(fd, False)
        self._resume()
        for path in filter(None, (log, excerpt_log)):
            console.log(path, self._source, b"")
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
        self._feed(data)
        self._show_unfinished_soon()
        return True

    def _feed(self, data: bytes) -> None:
        self._show_lines(self._splitter.feed(data))
        if self._shown and self._is_exact:
            self._show_bytes(self._for_console.feed(data))
        if self._log or self._excerpt_log:
            self._write_logs(self._for_logs.feed(data))

    def _show_lines(self, lines: list[bytes]) -> None:
        if self._shown and not self._is_exact and (lines := self._without_repeats(lines)):
            self._showing = False
            self._console.lines(self._stream, self._source, self._prefix, lines)

    def _show_bytes(self, data: bytes) -> None:
        if self.is_repeat:
            *lines, rest = data.split(b"\n")
            data = b"\n".join([*self._without_repeats(lines), rest])
        if data:
            self._console.append(self._stream, self._source, self._prefix, data)

    def _without_repeats(self, lines: list[bytes]) -> list[bytes]:
        return [line for line in lines if not self.is_repeat(line)] if self.is_repeat else lines

    def _write_logs(self, data: bytes) -> None:
        if data and self._log:
            self._console.log(self._log, self._source, data)
        if data and self._excerpt_log:
            lines = (line for line in data.split(b"\n") if any(text in line for text in self._excerpts))
            picked = b"".join(line + b"\n" for line in lines)
            self._console.log(self._excerpt_log, self._source, picked, self._prefix)

    def _show_unfinished_soon(self) -> None:
        if self._timer is None and self._shown and self._splitter.unfinished:
            self._timer = self._loop.call_later(_SETTLE, self._show_unfinished)

    def _show_unfinished(self) -> None:
        self._timer = None
        text = self._splitter.unfinished
        prompt = self._has_stdin and (
            self._console.is_terminal(self._stream) or text.endswith(_PROMPT_ENDINGS)
        )
        if not (text and (prompt or self._splitter.redrawing)):
            return
        if self._is_exact:
            self._show_bytes(self._for_console.take())
        else:
            self._showing = True
            self._console.open_line(self._stream, self._source, self._prefix + text)

    def _finish(self) -> None:
        if self._fd < 0:
            return
        self._loop.remove_reader(self._fd)
        os.close(self._fd)
        self._fd = -1
        if self._has_stdin:
            self._console.on_interrupted.pop(self._stream, None)
        self._show_lines(self._splitter.finish())
        self._show_bytes(self._for_console.take())
        if self._is_exact and self._prefix:  # other nodes may write to the same file
            self._console.end_line(self._stream, self._source)
        self._write_logs(self._for_logs.take())
        for path in filter(None, (self._log, self._excerpt_log)):
            self._console.close_log(path)
