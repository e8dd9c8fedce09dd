"""Where the node's ranks announce a prompt. It is all of the debugger that a job without one sets up."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Callable

from dlaunch.launcher.child import channel, debugger


class DebuggerSocket:
    def __init__(self, on_prompt: Callable[[int, int, socket.socket], None], *, post_mortem: bool) -> None:
        """`on_prompt` gets the rank's number, the process, and a connection to it."""
        self._on_prompt, self._post_mortem = on_prompt, post_mortem
        self._ours, self._theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        asyncio.get_running_loop().add_reader(self._ours, self._receive)

    def attach(self, number: int) -> tuple[dict[str, str], dict[int, int]]:
        """The rank's variables, and its descriptors as {its number: ours}, which the caller closes."""
        value = f"{os.fstat(self._theirs.fileno()).st_ino} {number} {int(self._post_mortem)}"
        return {debugger.VARIABLE: value}, {channel.DEBUGGER_FD: os.dup(self._theirs.fileno())}

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._ours)
        self._ours.close()
        self._theirs.close()

    def _receive(self) -> None:
        data, fds, _, _ = socket.recv_fds(self._ours, 64, 1)
        for fd in fds:  # a script may write anything to any descriptor, but sends none by mistake
            os.set_inheritable(fd, False)
            number, pid = map(int, data.split())
            self._on_prompt(number, pid, socket.socket(fileno=fd))
