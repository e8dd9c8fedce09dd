"""Socket settings that both ends of a store connection use."""

from __future__ import annotations

import socket

# Larger reads make malloc map and unmap memory for every small frame.
READ_BYTES = 64 << 10
# A script may have restored SIGPIPE's default action, which would kill it without a word.
SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
# poll() takes its timeout as a C int of milliseconds.
LONGEST_POLL = 86400.0

# The kernel gives up a link that has been silent for 30 s. Not every system has every option.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 15,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 3,
    "TCP_USER_TIMEOUT": 30_000,
}


def configure(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        try:
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        except (AttributeError, OSError):
            continue
