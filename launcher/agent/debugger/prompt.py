"""One stop of a rank's debugger: the connection to it, and its pseudo-terminal."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable

from dlaunch.launcher.child import channel
from dlaunch.launcher.child_channel import ChildChannel, ChildMessage
from dlaunch.launcher.terminal.messages import Size
from dlaunch.launcher.terminal.ptys import Pty
from dlaunch.launcher.terminal.rank_input import RankInput

_REPLAY = 4096
_PROMPT_PATIENCE = 0.2
_PAUSE = 0.05
_DRAIN_READS = 4


class Prompt:
    def __init__(
        self,
        sock: socket.socket,
        on_event: Callable[[ChildMessage], None],
        on_output: Callable[[bytes], None],
        is_congested: Callable[[], bool],
    ) -> None:
        """The last event is "left". "reading" comes once the rank's terminal is ready for the line."""
        self._on_event, self._on_output, self._is_congested = on_event, on_output, is_congested
        self._loop = asyncio.get_running_loop()
        self._channel = ChildChannel(sock, self._hear, lambda: self._hear({"event": "left", "how": "quit"}))
        self._pty: Pty | None = None
        self._input: RankInput | None = None
        self._awaited: tuple[bytes, asyncio.TimerHandle] | None = None  # the text of its prompt
        self.recent = b""  # for a user who attaches later
        self.is_reading = False

    @property
    def has_terminal(self) -> bool:
        return self._pty is not None

    def give_terminal(self, size: Size, label: str) -> None:
        """Raises OSError if the system has none left."""
        self._pty = pty = Pty(size)
        pty.accept_input()
        self._input = RankInput(os.dup(pty.master), lambda _: None)
        with contextlib.suppress(OSError):  # its channel tells us that it has gone
            channel.send(self._channel.socket, {"label": label}, [pty.slave])
        os.close(pty.slave)
        self._resume()

    def resize(self, size: Size) -> None:
        if self._pty:
            self._pty.resize(size)

    def type(self, data: bytes) -> None:
        self.is_reading &= not data.endswith((b"\r", b"\n"))
        if self._input:
            self._input.type(data)

    def drain(self) -> None:
        self._channel.drain()

    def close(self) -> None:
        """The connection first, so that the rank does not take the end of its terminal for Ctrl-D."""
        self._channel.close()
        self._stop_awaiting()
        if self._pty and self._input:
            self._loop.remove_reader(self._pty.master)
            self._input.close()
            self._pty.close()
            self._pty = None

    def _hear(self, message: ChildMessage) -> None:
        for _ in range(_DRAIN_READS):  # what it wrote before this comes first
            if not self._read():
                break
        if message["event"] == "reading":
            self._stop_awaiting()
            self._awaited = (
                message["prompt"].encode(errors="replace"),
                self._loop.call_later(_PROMPT_PATIENCE, self._announce_reading),
            )
            self._note(b"")
        else:
            self._on_event(message)

    def _resume(self) -> None:
        if self._pty:
            self._loop.add_reader(self._pty.master, self._on_readable)

    def _on_readable(self) -> None:
        assert self._pty, "its reader is removed with it"
        if self._is_congested():
            self._loop.remove_reader(self._pty.master)
            self._loop.call_later(_PAUSE, self._resume)
        else:
            self._read()

    def _read(self) -> bool:
        if self._pty and (data := self._pty.read()) is not None:
            if data:
                self._on_output(data)
                self._note(data)
                return True
            self._loop.remove_reader(self._pty.master)
        return False

    def _note(self, data: bytes) -> None:
        """readline writes the prompt once it has turned the echo off. Keys before that would show twice."""
        self.recent = (self.recent + data)[-_REPLAY:]
        if self._awaited and self.recent.endswith(self._awaited[0]):
            self._announce_reading()

    def _announce_reading(self) -> None:
        self._stop_awaiting()
        self.is_reading = True
        self._on_event({"event": "reading"})

    def _stop_awaiting(self) -> None:
        if self._awaited:
            self._awaited[1].cancel()
            self._awaited = None
