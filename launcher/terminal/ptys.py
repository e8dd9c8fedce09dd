"""Pseudo-terminals for ranks."""

from __future__ import annotations

import contextlib
import copy
import fcntl
import os
import struct
import termios
from collections.abc import Callable
from typing import Any

from dlaunch.launcher.output.console import Console
from dlaunch.launcher.output.lines import ESCAPE
from dlaunch.launcher.output.stream import READ_SIZE, RankStream
from dlaunch.launcher.terminal.keyboard import CHARACTERS, LOCAL_FLAGS, OUTPUT_FLAGS
from dlaunch.launcher.terminal.messages import Size


class Pty:
    """It passes output on unchanged. Raises OSError if the system has none left."""

    def __init__(self, size: Size) -> None:
        self.master, self.slave = os.openpty()  # whoever hands the slave to a rank closes it
        self.on_control: Callable[[int], None] | None = None  # in packet mode
        self._usual = termios.tcgetattr(self.slave)
        self._usual[OUTPUT_FLAGS] &= ~termios.OPOST
        # Until `accept_input`, a program that reads it finds its end, and does not hang.
        modes = copy.deepcopy(self._usual)
        modes[LOCAL_FLAGS] &= ~termios.ICANON
        modes[CHARACTERS][termios.VMIN] = modes[CHARACTERS][termios.VTIME] = 0
        termios.tcsetattr(self.slave, termios.TCSANOW, modes)
        os.set_blocking(self.master, False)
        self.resize(size)

    def accept_input(self) -> None:
        termios.tcsetattr(self.slave, termios.TCSANOW, self._usual)

    def resize(self, size: Size) -> None:
        if self.master >= 0:
            with contextlib.suppress(OSError):
                fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def read(self) -> bytes | None:
        """None if there is nothing yet, and nothing if no process has the slave open."""
        data = bytearray()
        while len(data) < READ_SIZE:  # the kernel gives 4 KiB at a time
            try:
                chunk = os.read(self.master, READ_SIZE)
            except BlockingIOError:
                return bytes(data) or None
            except OSError:
                break
            if not chunk:
                break
            if self.on_control and chunk[0]:
                self.on_control(chunk[0])
            data += chunk[1:] if self.on_control else chunk
        return bytes(data)

    def close(self) -> None:
        if self.master >= 0:
            os.close(self.master)
            self.master = -1


class PtyStream(RankStream):
    """A rank's stdout or stderr, on its way to a terminal."""

    def __init__(self, console: Console, pty: Pty, stream: int, **route: Any) -> None:
        self.pty = pty
        super().__init__(console, pty.master, stream, **route)

    def _receive(self) -> bytes | None:
        return self.pty.read()

    def _for_files(self, data: bytes) -> bytes:
        """The rank would have written no colours to a file."""
        return ESCAPE.sub(b"", data)

    def _close_descriptor(self) -> None:
        self.pty.close()
