"""Messages from one child process, on the event loop."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from dlaunch.launcher.child import channel

ChildMessage = dict[str, Any]


class ChildChannel:
    def __init__(
        self,
        sock: socket.socket,
        on_message: Callable[[ChildMessage], None],
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self.socket, self._on_message, self._on_close = sock, on_message, on_close
        self._loop = asyncio.get_running_loop()
        self._buffer = bytearray()
        self.is_open, self._draining = True, False
        self._loop.add_reader(sock, self.drain)

    def drain(self) -> None:
        """A handler that calls this again is passed over, so that messages keep their order."""
        if not self._draining:
            self._draining = True
            try:
                self._read()
            finally:
                self._draining = False

    def _read(self) -> None:
        while self.is_open:
            try:
                data = self.socket.recv(1 << 16, socket.MSG_DONTWAIT)
                self._buffer += data
                messages = channel.unframe(self._buffer)
            except BlockingIOError:
                return
            except (OSError, ValueError):  # a script may write anything to any descriptor
                data, messages = b"", []
            for message in messages:
                self._on_message(message)
            if not data:
                self.close()
                self._on_close()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.remove_reader(self.socket)
            self.socket.close()
