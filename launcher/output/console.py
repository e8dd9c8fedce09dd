"""Where everything that the agent prints goes: the ranks' lines, its own words and the log files."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
from collections import defaultdict
from collections.abc import Callable, Sequence

from dlaunch.launcher import formatting
from dlaunch.launcher.output.screen import Screen
from dlaunch.launcher.output.writer import HIGH_WATER, Writer

STDOUT, STDERR = 1, 2
# After a failure or a stop, output that nobody reads for this long is given up.
FLUSH_PATIENCE = 2.0
_RED = "\x1b[1;31m"
_PLAIN = "\x1b[0m"


class Console:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._progress = asyncio.Event()
        self._relieved: list[Callable[[], None]] = []
        self._complained: set[int | None] = set()
        shared = os.path.samestat(os.fstat(STDOUT), os.fstat(STDERR))
        self._screens = {STDOUT: Screen(os.isatty(STDOUT))}
        self._writers = {STDOUT: self._new_writer()}
        self._screens[STDERR] = self._screens[STDOUT] if shared else Screen(os.isatty(STDERR))
        self._writers[STDERR] = self._writers[STDOUT] if shared else self._new_writer()
        self._files = self._new_writer()
        self._logs: defaultdict[str, Screen] = defaultdict(lambda: Screen(terminal=False))
        self._all_writers = {*self._writers.values(), self._files}
        self.on_interrupted: dict[int, Callable[[], None]] = {}  # by stream: redraw a prompt
        # Directly, or through a launcher. The others keep every byte.
        self.reaches_terminal = [stream for stream in (STDOUT, STDERR) if self.is_terminal(stream)]

    def is_terminal(self, stream: int) -> bool:
        return self._screens[stream].terminal

    # dlaunch's own words

    def say(self, text: str, *, alarm: bool = False) -> None:
        head, *rest = formatting.own_lines(text)
        if alarm and self.is_terminal(STDERR) and not os.environ.get("NO_COLOR"):
            head = f"{_RED}{head}{_PLAIN}"
        self.lines(STDERR, None, b"", [line.encode(errors="backslashreplace") for line in (head, *rest)])

    def show_status(self, text: str) -> None:
        """On a terminal, a line that the next output replaces."""
        if text or self._screens[STDERR].holds(self):
            width = os.get_terminal_size(STDERR).columns or 80
            self.open_line(
                STDERR, self, f"dlaunch: {formatting.printable(text)}"[: width - 1].encode() if text else b""
            )

    def relay(self, stream: int, message: bytes) -> None:
        """For a launcher that takes it out again, so an open line is not ended for it."""
        self._writers[stream].write(stream, message)

    # The ranks' output

    def lines(self, stream: int, source: object, prefix: bytes, lines: Sequence[bytes]) -> None:
        self._writers[stream].write(stream, self._screens[stream].lines(source, prefix, lines))
        for redraw in self.on_interrupted.values():
            redraw()

    def append(self, stream: int, source: object, prefix: bytes, data: bytes) -> None:
        self._writers[stream].write(stream, self._screens[stream].append(source, prefix, data))

    def end_line(self, stream: int, source: object) -> None:
        if self._screens[stream].holds(source):
            self.append(stream, source, b"", b"\n")

    def open_line(self, stream: int, source: object, text: bytes) -> None:
        if data := self._screens[stream].open_line(source, text):
            self._writers[stream].write(stream, data)

    def user_ended_line(self) -> None:
        for screen in self._screens.values():
            if screen.terminal:
                screen.line_was_ended()

    def log(self, path: str, source: object, data: bytes, prefix: bytes = b"") -> None:
        """Without data, it only creates the file."""
        self._files.write(path, data and self._logs[path].append(source, prefix, data))

    def close_log(self, path: str) -> None:
        self._files.write(path, None)

    # Back-pressure

    def is_congested(self, stream: int) -> bool:
        return max(self._writers[stream].backlog, self._files.backlog) > HIGH_WATER

    def when_relieved(self, callback: Callable[[], None]) -> None:
        """Call back at the writers' next progress."""
        self._relieved.append(callback)
        for writer in self._all_writers:
            writer.awaited = True
        if all(writer.backlog <= HIGH_WATER for writer in self._all_writers):
            self._loop.call_soon(self._on_progress)

    async def flush(self, patience: float | None) -> None:
        """Wait for all output to be written, or until none has moved for `patience` seconds."""
        while True:
            self._progress.clear()
            for writer in self._all_writers:
                writer.awaited = True
            if not any(writer.backlog for writer in self._all_writers):
                return
            try:
                await asyncio.wait_for(self._progress.wait(), patience)
            except asyncio.TimeoutError:
                return

    def _new_writer(self) -> Writer:
        return Writer(
            lambda name, error: self.call_from_thread(self._on_error, name, error),
            lambda: self.call_from_thread(self._on_progress),
        )

    def call_from_thread(self, callback: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _on_progress(self) -> None:
        for writer in self._all_writers:
            writer.awaited = False
        self._progress.set()
        callbacks, self._relieved = self._relieved, []
        for callback in callbacks:
            callback()

    def _on_error(self, name: str, error: OSError) -> None:
        if error.errno not in self._complained and error.errno != errno.EPIPE:
            self._complained.add(error.errno)
            self.say(f"warning: cannot write {name}: {error.strerror}; the job goes on without that output")
