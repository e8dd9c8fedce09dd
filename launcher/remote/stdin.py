"""Carries a pipe or a file on the launcher's stdin to rank 0, no faster than the rank reads it.

The first chunk is only a copy, until the rank reads from it. Most never do, and the input may be that of the
shell's loop: `while read lr; do dlaunch --hosts ... $lr; done < sweep`.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import ctypes
import fcntl
import functools
import os
import queue
import select
import socket
import stat
import termios
import threading
import time
from collections.abc import Callable

from dlaunch.launcher.tasks import in_thread
from dlaunch.store.retry import backoff

_CHUNK = 1 << 16
_WINDOW = 8  # chunks on their way
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2


def has_input() -> bool:
    return not (os.isatty(0) or os.path.samestat(os.fstat(0), os.stat(os.devnull)))


class StdinSender:
    """It reads nothing until a node has started rank 0. An empty chunk is the end."""

    def __init__(self) -> None:
        self._send: Callable[[str], None] | None = None
        self._room, self._has_ended, self._is_wanted = 0, False, False
        self._changed = asyncio.Event()

    def send_to(self, send: Callable[[str], None]) -> None:
        """What was on its way to another node is lost, like what an earlier attempt had read."""
        if send != self._send:
            self._send, self._room = send, _WINDOW if self._is_wanted else 1
            self._changed.set()
            if self._has_ended:
                send("")

    def chunk_was_taken(self) -> None:
        self._room, self._is_wanted = self._room + 1 if self._is_wanted else _WINDOW, True
        self._changed.set()

    async def run(self) -> None:
        copied = b""
        while not self._has_ended:
            while not (self._send and self._room):
                self._changed.clear()
                await self._changed.wait()
            if self._is_wanted:
                data, copied = await in_thread(functools.partial(_read, skip=len(copied))), b""
            else:
                copied = await in_thread(_peek)
                data = copied or await in_thread(_read)
            self._room, self._has_ended = self._room - 1, not data
            self._send(base64.b64encode(data).decode())


def _peek() -> bytes:
    """What a read would return. Nothing also where the system cannot tell."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(mode := os.fstat(0).st_mode):
            return os.pread(0, _CHUNK, os.lseek(0, 0, os.SEEK_CUR))
        select.select([0], [], [])
        if stat.S_ISSOCK(mode):
            with socket.socket(fileno=os.dup(0)) as sock:
                return sock.recv(_CHUNK, socket.MSG_PEEK)
        if tee := getattr(ctypes.CDLL(None), "tee", None):  # Linux's, for a pipe
            reader, writer = os.pipe()
            with open(reader, "rb") as copy:
                tee(0, writer, ctypes.c_size_t(_CHUNK), 0)
                os.close(writer)
                return copy.read()
    return b""


def _read(skip: int = 0) -> bytes:
    while True:
        try:
            data = os.read(0, skip or _CHUNK)
            if not (skip and data):
                return data
            skip -= len(data)
        except BlockingIOError:  # whoever shares the descriptor made it non-blocking
            select.select([0], [], [])
        except OSError:  # as under nohup, which opens it for writing
            return b""


class StdinReceiver:
    """`fd` is the end that rank 0 of each attempt reads. `on_taken` is called on a thread."""

    def __init__(self, on_taken: Callable[[], None]) -> None:
        self.fd, self._pipe = os.pipe()
        self._on_taken = on_taken
        self._chunks: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self._write, name="dlaunch-stdin", daemon=True).start()

    def receive(self, chunk: str) -> None:
        self._chunks.put(chunk)

    def _write(self) -> None:
        with contextlib.suppress(OSError), open(self._pipe, "wb") as pipe:
            is_wanted, pauses = False, backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
            while data := base64.b64decode(self._chunks.get()):
                pipe.write(data)
                pipe.flush()
                while not (is_wanted := is_wanted or self._unread() < len(data)):
                    time.sleep(next(pauses))  # nothing tells a pipe's writer of a read
                self._on_taken()

    def _unread(self) -> int:
        fcntl.ioctl(self._pipe, termios.FIONREAD, count := ctypes.c_int())
        return count.value
