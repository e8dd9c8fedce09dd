"""Reads one of a rank's streams, and passes it on to the console and the logs."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable

from dlaunch.launcher.output.console import Console
from dlaunch.launcher.output.lines import LineBuffer, LineSplitter
from dlaunch.launcher.output.terminal_output import SETTLE, TerminalOutput

READ_SIZE = 1 << 16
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
        label: str = "",
    ) -> None:
        self._console, self._fd, self._stream = console, fd, stream
        self._prefix, self._log, self._shown, self._has_stdin = prefix, log, shown, has_stdin
        self._copy = console.copy and console.copy.open(stream, label, prefix, log, shown=shown)
        if label and console.copy and console.copy.is_only:
            self._shown = False
        self._excerpt_log, self._excerpts = excerpt_log, excerpts
        self._loop = asyncio.get_running_loop()
        self._splitter = LineSplitter()
        self.terminal: TerminalOutput | None = None  # without one, every byte is kept
        if console.is_terminal(stream):
            self.terminal = TerminalOutput(console, stream, prefix, has_stdin=has_stdin)
        self._for_console, self._for_logs = LineBuffer(splits=bool(prefix)), LineBuffer()
        self._source = object()  # the console remembers it for as long as its last line is open
        self._timer: asyncio.TimerHandle | None = None
        self.last_output = 0.0
        self.is_repeat: Callable[[bytes], bool] | None = None  # of a line that the console is spared
        self.tap: Callable[[bytes], None] | None = None  # gets the bytes too
        os.set_blocking(fd, False)
        self._resume()
        for path in filter(None, (log, excerpt_log)):
            console.log(path, self._source, b"")

    def tail(self) -> list[str]:
        return self._splitter.tail()

    def is_source(self, source: object) -> bool:
        return source is self._source or source is self.terminal

    def drain(self) -> None:
        for _ in range(_DRAIN_READS):
            if self._fd < 0 or not self._read():
                return

    def close(self) -> None:
        self.drain()
        self._finish()

    def expect_prompts(self) -> None:
        self._has_stdin = True
        if self.terminal:
            self.terminal.expect_prompts()

    def _resume(self) -> None:
        if self._fd >= 0:
            self._loop.add_reader(self._fd, self._on_readable)

    def _on_readable(self) -> None:
        if self._console.is_congested(self._stream, self._source):
            # The rank blocks on its pipe, as it would with the slow reader itself.
            self._loop.remove_reader(self._fd)
            self._console.when_relieved(self._resume)
        else:
            self._read()

    def _receive(self) -> bytes | None:
        try:
            return os.read(self._fd, READ_SIZE)
        except BlockingIOError:
            return None

    def _close_descriptor(self) -> None:
        os.close(self._fd)

    def _read(self) -> bool:
        if (data := self._receive()) is None:
            return False
        if not data:
            self._finish()
            return False
        self.last_output = self._loop.time()
        self._feed(data)
        self._show_unfinished_soon()
        return True

    def _feed(self, data: bytes) -> None:
        if self._copy and (copied := self._for_files(data)):
            self._copy(copied)
        if self.tap:
            self.tap(data)
        self._splitter.feed(data)
        if self._shown and self.terminal:
            self.terminal.feed(data, self.is_repeat)
        elif self._shown:
            self._show_bytes(self._for_console.feed(data))
        if self._log or self._excerpt_log:
            self._write_logs(self._for_logs.feed(data))

    def _show_bytes(self, data: bytes) -> None:
        if self.is_repeat:
            *lines, rest = data.split(b"\n")
            data = b"\n".join([*(line for line in lines if not self.is_repeat(line)), rest])
        if data:
            self._console.append(self._stream, self._source, self._prefix, data)

    def _for_files(self, data: bytes) -> bytes:
        return data

    def _write_logs(self, data: bytes) -> None:
        data = self._for_files(data)
        if data and self._log:
            self._console.log(self._log, self._source, data)
        if data and self._excerpt_log:
            lines = (line for line in data.split(b"\n") if any(text in line for text in self._excerpts))
            picked = b"".join(line + b"\n" for line in lines)
            self._console.log(self._excerpt_log, self._source, picked, self._prefix)

    def _show_unfinished_soon(self) -> None:
        if self._timer is None and self._shown and not self.terminal and self._splitter.unfinished:
            self._timer = self._loop.call_later(SETTLE, self._show_unfinished)

    def _show_unfinished(self) -> None:
        self._timer = None
        text = self._splitter.unfinished
        if text and (self._splitter.redrawing or (self._has_stdin and text.endswith(_PROMPT_ENDINGS))):
            self._show_bytes(self._for_console.take())

    def _finish(self) -> None:
        if self._fd < 0:
            return
        self._loop.remove_reader(self._fd)
        self._close_descriptor()
        self._fd = -1
        if self._copy:
            self._copy(b"")
        self._show_bytes(self._for_console.take())
        if self.terminal:
            self.terminal.finish()
        elif self._prefix:  # other nodes may write to the same file
            self._console.end_line(self._stream, self._source)
        self._write_logs(self._for_logs.take())
        for path in filter(None, (self._log, self._excerpt_log)):
            self._console.close_log(path)
