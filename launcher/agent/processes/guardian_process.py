"""Starts the guardian. That needs nothing of the job, so it can get ready while the job is configured."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys

from dlaunch.collectives.environment import NODE_MARK
from dlaunch.launcher import child
from dlaunch.launcher.child import system

BOOT = os.path.join(os.path.dirname(child.__file__), "boot.py")
_SEND_PATIENCE = 60


class GuardianProcess:
    """It has our folder, limits and variables as they are now. It exits when `socket` is closed."""

    def __init__(self, node_id: str = "") -> None:
        self.node_id = node_id or os.urandom(6).hex()
        self.env = {**os.environ, NODE_MARK: self.node_id}
        self.socket, theirs = socket_pair()
        with theirs:
            theirs.set_inheritable(True)
            self.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, *system.GUARDIAN_FLAGS, BOOT, "guardian", str(theirs.fileno()), NODE_MARK],
                self.env,
                file_actions=[(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1)],
                setsid=system.IS_LINUX,  # not every libc can; elsewhere the guardian does it
            )

    def dismiss(self) -> None:
        """Before it has been given any work."""
        self.socket.close()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Our end gives up sending to a helper that does not read."""
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_PATIENCE, 0))
    return ours, theirs
