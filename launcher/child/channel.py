"""JSON messages, with file descriptors, over a Unix socket between processes of one job."""

from __future__ import annotations

import json
import os
import signal
import socket

TYPE_CHECKING = False  # importing `typing` would slow every rank's start
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    Message = dict[str, Any]

# Where a rank finds its descriptors: far from the low numbers that shell scripts redirect.
PMI_FD = 200
CONTROL_FD = 201
STACK_FD = 202
STATE_FD = 203
STEPS_FD = 204
DEBUGGER_FD = 206
TERMINAL_FD = 207  # it becomes the controlling terminal, and is closed
MEMORY_FD = 209

# What the agent asks of a rank's probe: a sample, also with torch's unfinished call, or with MPI's peers.
SAMPLE, WITH_CALL, WITH_PEERS = b"?", b"!", b"@"

# It holds the rules by which a rank reports its imports, and is gone before the script starts.
LEARNING_VARIABLE = "_DLAUNCH_LEARNING"

# Ctrl-C at a debugger's prompt. Should it come too late, it is ignored.
INTERRUPT = signal.SIGURG

# People and schedulers aim these at the job. Its helpers must outlast them.
JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)

_HEADER = 4
_MAX_FDS = 16


def frame(message: Message) -> bytes:
    body = json.dumps(message).encode()
    return len(body).to_bytes(_HEADER, "big") + body


def unframe(buffer: bytearray) -> list[Message]:
    """Take the whole messages from the front of `buffer`."""
    messages = []
    while len(buffer) >= _HEADER and len(buffer) >= (
        end := _HEADER + int.from_bytes(buffer[:_HEADER], "big")
    ):
        messages.append(json.loads(buffer[_HEADER:end]))
        del buffer[:end]
    return messages


def send(sock: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    data = frame(message)
    sent = socket.send_fds(sock, [data], fds) if fds else 0
    if sent < len(data):
        sock.sendall(data[sent:])


def receive(sock: socket.socket) -> tuple[Message, list[int]] | None:
    """Block for one message. None means that the other end has gone."""
    try:
        header, fds, _, _ = socket.recv_fds(sock, _HEADER, _MAX_FDS)
        for fd in fds:
            os.set_inheritable(fd, False)
        buffer = bytearray(header)
        while header:
            wanted = _HEADER + (int.from_bytes(buffer[:_HEADER], "big") if len(buffer) >= _HEADER else 0)
            if len(buffer) == wanted:
                return unframe(buffer)[0], fds
            header = sock.recv(wanted - len(buffer))
            buffer += header
    except ConnectionError:
        pass
    return None
