"""Where everything that the agent prints goes: the ranks' lines, its own words and the log files."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from dlaunch.launcher import formatting
from dlaunch.launcher.output.screen import Screen
from dlaunch.launcher.output.writer import HIGH_WATER, Writer

STDOUT, STDERR = 1, 2
# After a failure or a stop, output that nobody reads for this long is given up.
FLUSH_PATIENCE = 2.0
_DEFERRED_CALL = 256  # bytes, roughly
_ANY = object()
_RED = "\x1b[1;31m"
_PLAIN = "\x1b[0m"


class OutputCopy(Protocol):
    """Keeps what passes through a console, for `dlaunch logs`. It never blocks."""

    is_only: bool  # the ranks' output is not shown besides

    def say(self, text: str) -> None: ...

    def open(
        self, stream: int, label: str, prefix: bytes, log: str, *, shown: bool
    ) -> Callable[[bytes], None]:
        """Returns what takes that stream's bytes, and b"" at its end."""


class Source(Protocol):
    def is_source(self, source: object) -> bool: ...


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
        self.copy: OutputCopy | None = None
        self._all_writers = {*self._writers.values(), self._files}
        self.on_interrupted: dict[object, Callable[[], None]] = {}  # by source: redraw a prompt
        self.columns = 0  # of the terminal
        self.never_held: set[object] = {None, self}
        self._unheld: Sequence[Source] = ()  # while there are any, all other sources wait
        self._held: list[Callable[[], None]] = []
        self._held_bytes = 0

    def is_terminal(self, stream: int) -> bool:
        """Directly, or through a launcher. The other streams keep every byte."""
        return self._screens[stream].terminal

    def stand_for(self, terminals: Collection[int], columns: int) -> None:
        """For the launcher's streams."""
        self.columns = columns
        for stream in (STDOUT, STDERR):
            self._screens[stream].terminal = stream in terminals

    def add_terminal(self, fd: int) -> int:
        """Makes it a third stream."""
        self._screens[fd], self._writers[fd] = Screen(terminal=True), self._new_writer()
        self._all_writers.add(self._writers[fd])
        return fd

    # dlaunch's own words

    def say(self, text: str, *, alarm: bool = False) -> None:
        if self.copy:
            self.copy.say(text)
        head, *rest = formatting.own_lines(text)
        if alarm and self.is_terminal(STDERR) and not os.environ.get("NO_COLOR"):
            head = f"{_RED}{head}{_PLAIN}"
        self.lines(STDERR, None, b"", [line.encode(errors="backslashreplace") for line in (head, *rest)])

    def show_status(self, text: str) -> None:
        """On a terminal, a line that the next output replaces."""
        if text or self._screens[STDERR].holds(self):
            width = self.columns or 80
            self.open_line(
                STDERR, self, f"dlaunch: {formatting.printable(text)}"[: width - 1].encode() if text else b""
            )

    def relay(self, stream: int, message: bytes) -> None:
        """For a launcher that takes it out again, so an open line is not ended for it."""
        self._writers[stream].write(stream, message)

    # The ranks' output

    def lines(self, stream: int, source: object, prefix: bytes, lines: Sequence[bytes]) -> None:
        self._writers[stream].write(stream, self._screens[stream].lines(source, prefix, lines))
        self._redraw_prompts()

    def rows(self, stream: int, source: object, data: bytes) -> None:
        if self._is_held(source):
            self._defer(lambda: self.rows(stream, source, data), data)
            return
        self._writers[stream].write(stream, self._screens[stream].rows(source, data))
        self._redraw_prompts()

    def _redraw_prompts(self) -> None:
        for redraw in self.on_interrupted.values():
            redraw()

    def append(self, stream: int, source: object, prefix: bytes, data: bytes) -> None:
        if self._is_held(source):
            self._defer(lambda: self.append(stream, source, prefix, data), data)
        else:
            self._writers[stream].write(stream, self._screens[stream].append(source, prefix, data))

    def end_line(self, stream: int, source: object) -> None:
        if self._is_held(source):
            self._defer(lambda: self.end_line(stream, source), b"")
        elif self._screens[stream].holds(source):
            self.append(stream, source, b"", b"\n")

    def open_line(self, stream: int, source: object, text: bytes) -> None:
        if self._is_held(source):
            self._defer(lambda: self.open_line(stream, source, text), text)
        elif data := self._screens[stream].open_line(source, text):
            self._writers[stream].write(stream, data)

    def has_open_line(self, stream: int) -> bool:
        return not self._screens[stream].holds(None)

    def user_ended_line(self) -> None:
        for screen in self._screens.values():
            if screen.terminal:
                screen.line_was_ended()

    def log(self, path: str, source: object, data: bytes, prefix: bytes = b"") -> None:
        """Without data, it only creates the file."""
        self._files.write(path, data and self._logs[path].append(source, prefix, data))

    def close_log(self, path: str) -> None:
        self._files.write(path, None)

    # While a debugger has the terminal

    def hold(self, *, but: Sequence[Source]) -> None:
        self._unheld = but

    def release(self, *, but: Sequence[Source]) -> None:
        """Ends that hold, unless another has taken its place."""
        if self._unheld is but:
            held, self._unheld, self._held, self._held_bytes = self._held, (), [], 0
            for write in held:
                write()
            self._on_progress()

    def _is_held(self, source: object) -> bool:
        if not self._unheld or source in self.never_held:
            return False
        return not any(each.is_source(source) for each in self._unheld)

    def _defer(self, write: Callable[[], None], data: bytes) -> None:
        self._held.append(write)
        self._held_bytes += len(data) + _DEFERRED_CALL

    # Back-pressure

    def is_congested(self, stream: int, source: object = _ANY) -> bool:
        return self.is_backed_up(stream) or (self._held_bytes > HIGH_WATER and self._is_held(source))

    def is_backed_up(self, stream: int) -> bool:
        return max(self._writers[stream].backlog, self._files.backlog) > HIGH_WATER

    def when_relieved(self, callback: Callable[[], None]) -> None:
        """Call back at the writers' next progress."""
        self._relieved.append(callback)
        for writer in self._all_writers:
            writer.awaited = True
        if max(self._held_bytes, *(writer.backlog for writer in self._all_writers)) <= HIGH_WATER:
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
