"""Standard input for rank 0."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Sequence

from dlaunch.launcher.output.console import Console
from dlaunch.launcher.output.stream import RankStream

_BACKGROUND_PAUSE = 0.2


def open_stdin(console: Console, streams: Sequence[RankStream]) -> tuple[int, TerminalRelay | None]:
    """A descriptor for rank 0, which the caller closes; and the relay that feeds it, if there is one.

    `streams` are where rank 0's prompts appear.
    """

    def on_input() -> None:
        for stream in streams:
            stream.prompt_was_answered()
        console.user_ended_line()

    if not os.isatty(0):
        return os.dup(0), None
    reader, writer = os.pipe()
    return reader, TerminalRelay(writer, on_input)


class TerminalRelay:
    """Ranks have sessions of their own, where job control does not hold: given the terminal itself,
    rank 0 of a background job would take what is typed for the shell."""

    def __init__(self, pipe: int, on_input: Callable[[], None]) -> None:
        self._pipe, self._on_input = pipe, on_input
        self._loop = asyncio.get_running_loop()
        self._unsent = b""
        os.set_blocking(pipe, False)
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # reading in the background fails, and does not stop us
        self._resume()

    def close(self) -> None:
        if self._pipe >= 0:
            self._loop.remove_reader(0)
            self._loop.remove_writer(self._pipe)
            os.close(self._pipe)
            self._pipe = -1

    def _resume(self) -> None:
        if self._pipe >= 0:
            self._loop.add_reader(0, self._read)

    def _read(self) -> None:
        self._loop.remove_reader(0)
        try:
            self._unsent = _read_without_waiting()
        except OSError:
            # Not ours to read now. Nothing tells a running job that it was brought to the foreground.
            self._loop.call_later(_BACKGROUND_PAUSE, self._resume)
            return
        if self._unsent:
            self._on_input()
            self._loop.add_writer(self._pipe, self._write)
        else:
            self.close()

    def _write(self) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                self._unsent = self._unsent[os.write(self._pipe, self._unsent) :]
        except OSError:
            self.close()
            return
        if not self._unsent:
            self._loop.remove_writer(self._pipe)
            self._resume()


def _read_without_waiting() -> bytes:
    """A pager may have taken the input since we were woken. The shell shares the flag, so put it back."""
    blocking = os.get_blocking(0)
    os.set_blocking(0, False)
    try:
        return os.read(0, 4096)
    finally:
        os.set_blocking(0, blocking)
