"""Reads the user's terminal and sets its modes, only ever in the foreground, and puts them back."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import termios
from collections.abc import Callable
from typing import Any

from dlaunch.launcher import child
from dlaunch.launcher.terminal.messages import Modes

INPUT_FLAGS, OUTPUT_FLAGS, LOCAL_FLAGS, CHARACTERS = 0, 1, 3, 6  # in the list that tcgetattr returns
# The modes that a rank may turn off on the user's terminal. Output is left alone, since all ranks share it.
FLAGS = {
    **dict.fromkeys(("ICRNL", "IXON"), INPUT_FLAGS),
    **dict.fromkeys(("ECHO", "ICANON", "ISIG", "IEXTEN"), LOCAL_FLAGS),
}

# Nothing tells a running job that it was brought to the foreground. The shorter is for a hidden secret.
_BACKGROUND_PAUSE, _URGENT_PAUSE = 0.25, 0.02


class Keyboard:
    """Ranks are outside the shell's job control: given the terminal itself, rank 0 of a background job
    would take what is typed for the shell.

    `on_typed` gets no bytes for Ctrl-D, and None once the terminal has hung up.
    """

    def __init__(
        self, fd: int, on_typed: Callable[[bytes | None], None], on_foreground: Callable[[], None]
    ) -> None:
        self.fd, self._on_typed, self._on_foreground = fd, on_typed, on_foreground
        self._loop = asyncio.get_running_loop()
        self._wanted: Modes | None = None
        self._original: list[Any] | None = None  # while ours are in force
        self._timer: asyncio.TimerHandle | None = None
        self._guard: subprocess.Popen[bytes] | None = None
        self.has_hung_up = False
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # reading in the background fails, and does not stop us

    @property
    def is_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self.fd) == os.getpgrp()
        except OSError:  # it is not our controlling terminal, so there is no job control
            return True

    def use(self, modes: Modes | None) -> None:
        """With None it is not read either."""
        if modes != self._wanted:
            self._wanted = modes
            self.update()

    def update(self) -> None:
        """Also after a stop, during which the shell has had the terminal."""
        self._loop.remove_reader(self.fd)
        if self._timer:
            self._timer.cancel()
        if self.has_hung_up:
            return
        if not self.is_foreground:
            self.restore()
            self._timer = self._loop.call_later(
                _URGENT_PAUSE if self._wanted else _BACKGROUND_PAUSE, self._look_again
            )
            return
        if self._wanted:
            self._apply(self._wanted)
        else:
            self.restore()
        if self._wanted is not None:
            self._loop.add_reader(self.fd, self._read)

    def restore(self) -> None:
        if original := self._original:
            self._original = None
            if self.is_foreground:
                with contextlib.suppress(termios.error):
                    termios.tcsetattr(self.fd, termios.TCSANOW, original)
            self._tell_guard([])

    def discard_input(self) -> None:
        if self.is_foreground:
            with contextlib.suppress(termios.error):
                termios.tcflush(self.fd, termios.TCIFLUSH)

    def close(self) -> None:
        self.restore()
        self.has_hung_up = True
        self.update()
        if guard := self._guard:
            self._guard = None
            with guard:
                guard.kill()

    def _look_again(self) -> None:
        self.update()
        if self.is_foreground:
            self._on_foreground()

    def _apply(self, modes: Modes) -> None:
        with contextlib.suppress(termios.error, OSError):  # the next read finds that it has hung up
            self._original = original = self._original or termios.tcgetattr(self.fd)
            changed = [*original[:CHARACTERS], characters := list(original[CHARACTERS])]
            for name in FLAGS.keys() & modes:
                changed[FLAGS[name]] &= ~getattr(termios, name)
            if "ICANON" in modes:
                characters[termios.VMIN], characters[termios.VTIME] = 1, 0
            if "INTR" in modes:
                characters[termios.VINTR] = bytes([os.fpathconf(self.fd, "PC_VDISABLE")])
            self._tell_guard([original, changed])
            termios.tcsetattr(self.fd, termios.TCSANOW, changed)

    def _tell_guard(self, states: list[list[Any]]) -> None:
        """It restores the terminal if we are killed. Most jobs change no mode, and start none."""
        with contextlib.suppress(OSError):
            if self._guard is None and states:
                self._guard = subprocess.Popen(
                    [sys.executable, "-I", "-S", os.path.join(child.__path__[0], "terminal_guard.py")],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=self.fd,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            if self._guard and self._guard.stdin:
                self._guard.stdin.write(json.dumps(states, default=ord).encode() + b"\n")

    def _read(self) -> None:
        try:
            data = self._read_without_waiting()
        except BlockingIOError:
            return
        except OSError:
            if not self.is_foreground:
                self.update()
                return
            data = None
        if data or (data is not None and os.isatty(self.fd)):
            self._on_typed(data)
        else:
            self.close()
            self._on_typed(None)

    def _read_without_waiting(self) -> bytes:
        """A pager may have taken the input since we were woken. The shell shares the flag, so put it back."""
        blocking = os.get_blocking(self.fd)
        os.set_blocking(self.fd, False)
        try:
            return os.read(self.fd, 4096)
        finally:
            os.set_blocking(self.fd, blocking)
