"""A rank's side: it writes each commit into memory that its agent holds, and reads the one to resume from.

A commit begins only once the one before is complete on all ranks and copied. So that one is never
overwritten, and two buffers are enough.
"""

from __future__ import annotations

import mmap
import os
import select
import signal
import socket
import stat
import sys
from typing import Any

from dlaunch.collectives.environment import JobEnvironment
from dlaunch.launcher import formatting
from dlaunch.launcher.child import channel
from dlaunch.launcher.failure import memory
from dlaunch.launcher.frozen import dataclass
from dlaunch.store.errors import DlaunchError

_LONG_WAIT = 60.0
_POPULATE = getattr(mmap, "MAP_POPULATE", 0)


class StateError(DlaunchError):
    """The training state cannot be kept or restored."""


@dataclass(frozen=True)
class ResumePoint:
    step: int
    world_size: int  # of the attempt that made the commit
    shared_parts: int  # over which the replicated values are spread


class CommitClient:
    def __init__(self, job: JobEnvironment) -> None:
        self._job = job
        try:
            if not stat.S_ISSOCK(os.fstat(channel.STATE_FD).st_mode):
                raise OSError
            self._socket = socket.socket(fileno=os.dup(channel.STATE_FD))
        except OSError:
            if os.environ.get("PMI_SPAWNED"):
                raise StateError(
                    "a spawned process cannot keep a State; only the job's own ranks can"
                ) from None
            raise StateError(
                f"dlaunch.State needs descriptor {channel.STATE_FD}, which this process has not inherited "
                "from its rank; make the State in the rank's own process, or pass the descriptor on"
            ) from None
        os.set_inheritable(channel.STATE_FD, False)  # it is this process's from now on
        self._pid = os.getpid()
        self._maps: dict[tuple[int, int], mmap.mmap] = {}  # by inode, so each is mapped once
        self._sizes = (0, 0)
        self._is_pausing = self._is_over = False
        self._buffers: tuple[dict[str, Any], list[int]] | None = None
        opened, _ = self._ask({"do": "open"}, "opened")
        self.resume = ResumePoint(**opened["resume"]) if opened["resume"] else None
        self.interval: int = opened["interval"]  # the longest that any rank proposed; the same on all

    def read_own(self, rank: int) -> memoryview:
        """What that rank wrote for itself in the commit to resume from. Valid until `restored`."""
        return self._read(f"rank-{rank}")

    def read_shared(self, index: int) -> memoryview:
        return self._read(f"shared-{index}")

    def restored(self) -> None:
        """The agent may now free what it fetched."""
        self._refuse_in_child()
        channel.send(self._socket, {"do": "restored"})

    def begin(self, own_size: int, shared_size: int) -> tuple[memoryview, memoryview] | None:
        """Where to write the two parts. None once a rank has ended, since no commit can then be complete."""
        self._refuse_in_child()
        while not (self._buffers or self._is_over):
            if not self._is_readable(_LONG_WAIT):
                self._say("the last commit is not complete yet: every rank must commit at the same steps")
            self._receive()
        if self._buffers is None:
            return None
        (message, fds), self._buffers, self._sizes = self._buffers, None, (own_size, shared_size)
        self.interval = message["interval"]
        try:
            self._make_room(fds)
            own, shared = (self._map(fd, size) for fd, size in zip(fds, self._sizes, strict=True))
        finally:
            for fd in fds:
                os.close(fd)
        return own, shared

    def finish(self, step: int, proposed_interval: int) -> None:
        """Both parts are written. For `dlaunch restart` this does not return until the rank is signalled."""
        while self._is_readable(0):
            self._receive()
        commit = {
            "step": step,
            "sizes": self._sizes,
            "interval": proposed_interval,
            "paused": self._is_pausing,
        }
        channel.send(self._socket, {"do": "commit", **commit})
        if self._is_pausing:
            signal.pause()

    def _refuse_in_child(self) -> None:
        if os.getpid() != self._pid:
            raise StateError("a State works only in the rank's own process, not in a child forked from it")

    def _make_room(self, fds: list[int]) -> None:
        growth = [max(0, size - os.fstat(fd).st_size) for fd, size in zip(fds, self._sizes, strict=True)]
        if sum(growth) and (needed := sum(growth) * self._job.local_size) > (room := memory.room()):
            raise StateError(
                f"a commit needs {formatting.size(needed)} more on {os.uname().nodename}, where only "
                f"{formatting.size(room)} of memory is free; keep less in the State, or raise the job's limit"
            )
        for fd, size, more in zip(fds, self._sizes, growth, strict=True):
            if more:  # with room to spare, which costs nothing until it is used
                os.ftruncate(fd, size + (64 << 10))

    def _map(self, fd: int, size: int) -> memoryview:
        status = os.fstat(fd)
        key = status.st_dev, status.st_ino
        if size and (key not in self._maps or len(self._maps[key]) < size):
            self._maps[key] = mmap.mmap(fd, status.st_size, mmap.MAP_SHARED | _POPULATE)
        return memoryview(self._maps[key] if size else bytearray())[:size]

    def _read(self, part: str) -> memoryview:
        answer, fds = self._ask({"do": "read", "part": part}, "part")
        if "error" in answer:
            raise StateError(answer["error"])
        with open(fds[0], "rb") as file:
            # A private mapping: writable, as frameworks want it, and the commit stays as it is.
            return memoryview(mmap.mmap(file.fileno(), answer["size"], access=mmap.ACCESS_COPY))

    def _ask(self, request: dict[str, Any], answer: str) -> tuple[dict[str, Any], list[int]]:
        self._refuse_in_child()
        channel.send(self._socket, request)
        while (received := self._receive())[0]["event"] != answer:
            pass
        return received

    def _receive(self) -> tuple[dict[str, Any], list[int]]:
        if (received := channel.receive(self._socket)) is None:
            raise StateError("the agent that keeps the state has gone")
        event = received[0]["event"]
        if event == "refused":
            raise StateError(received[0]["reason"])
        self._buffers = received if event == "buffers" else self._buffers
        self._is_pausing |= event == "pause"
        self._is_over |= event == "over"
        return received

    def _is_readable(self, timeout: float) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(timeout * 1000))

    def _say(self, text: str) -> None:
        print(f"dlaunch: {text}", file=sys.stderr)
