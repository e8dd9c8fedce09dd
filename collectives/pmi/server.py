"""Serves PMI-1 to ranks, each on a socket of its own, from an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dlaunch.collectives.pmi.protocol import (
    BARRIER_OUT,
    INIT_REFUSED,
    LINE_LIMIT,
    Block,
    Responder,
    WorldAttributes,
    get_reply,
    is_init,
)

if TYPE_CHECKING:
    from dlaunch.collectives.pmi.dynamic import DynamicRequest, SpawnReader

INIT, FINALIZE = "MPI_Init", "MPI_Finalize"
_HOLD_SECONDS = 0.25  # not for ever: with MPI's sessions, some ranks may never start it
_CREDENTIALS = struct.Struct("3i")  # Linux's: a pid, a user and a group
_DYNAMIC = (b"mcmd=spawn", b"cmd=publish_name ", b"cmd=unpublish_name ", b"cmd=lookup_name ")


@dataclass(frozen=True)
class PmiHooks:
    # All ranks of this server are in a barrier, with what they put since the last. Answer with `release`.
    on_barrier: Callable[[dict[str, str]], None]
    on_abort: Callable[[int, int], None]  # the rank, and its code
    on_broken_barrier: Callable[[], None] = lambda: None  # some wait in it, and another has hung up
    on_finalize: Callable[[], None] = lambda: None  # a rank has begun to wait in MPI_Finalize
    on_hang_up: Callable[[int], None] = lambda _: None
    # A rank spawns or uses a name, and waits for `conclude`. Without this hook it is refused.
    on_request: Callable[[int, DynamicRequest], None] | None = None
    # A rank gets a key, and waits for `answer_get`. Without this hook the server keeps all that was put.
    on_get: Callable[[int, str], None] | None = None


class PmiServer:
    """For `served` of the job's `size` ranks."""

    def __init__(
        self,
        kvsname: str,
        size: int,
        served: int,
        blocks: list[Block],
        hooks: PmiHooks,
        attributes: WorldAttributes | None = None,
    ) -> None:
        self._size, self._served, self._hooks = size, served, hooks
        self._responder = Responder(
            kvsname,
            attributes or WorldAttributes(),
            blocks,
            self._enter_barrier,
            hooks.on_abort,
            hooks.on_get,
        )
        self._loop = asyncio.get_running_loop()
        self._sockets: dict[int, socket.socket] = {}
        self._one_has_left = False
        self._has_met = False  # in a barrier, since MPI was last started
        self._excused: set[int] = set()
        self._owners: dict[int, int] = {}  # by rank: the process that last started MPI, or 0 if unknown
        self._refused: set[int] = set()  # processes that came while their rank's owner was running
        self._spawns: dict[int, SpawnReader] = {}  # by rank: the request that it is in the middle of
        self._held: dict[int, bytes] = {}  # by rank: the answer to its first request
        self.last_heard: dict[int, float] = {}
        self.waiting: dict[int, float] = {}  # the ranks in the barrier, and since when

    @property
    def is_used(self) -> bool:
        return bool(self._responder.starts)

    def has_started(self, rank: int) -> bool:
        return self._responder.starts[rank] > 0

    def is_running(self, rank: int) -> bool:
        return rank in self._responder.running

    def call_of(self, rank: int) -> str:
        """INIT or FINALIZE, if the rank waits there for others.

        MPICH starts through shared memory within a node, which needs all its ranks, and through a barrier
        between nodes. It ends with a barrier.
        """
        starts = self._responder.starts
        if starts[rank] > (min(starts.values()) if len(starts) == self._served else 0):
            return INIT
        if rank not in self.waiting:
            return ""
        needs_other_nodes = self._served < self._size and not self._has_met
        return INIT if self._responder.unpublished or needs_other_nodes else FINALIZE

    def excuse(self, rank: int) -> None:
        """It has ended without MPI_Finalize. The others' barrier there need not wait for it."""
        if rank in self._responder.running and rank not in self.waiting:
            self._excused.add(rank)
            self._check_barrier()

    def attach(self, rank: int, sock: socket.socket) -> None:
        self.hang_up(rank)  # if it is one that starts again
        sock.setblocking(False)
        if sys.platform == "linux" and sock.family == socket.AF_UNIX:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._sockets[rank] = sock
        self._loop.add_reader(sock, self._read, rank, bytearray())

    def answer_get(self, rank: int, value: str | None) -> None:
        self._reply(rank, get_reply(value))

    def release(self) -> None:
        """End the barrier."""
        waiting, self.waiting, self._has_met = self.waiting, {}, True
        for rank in waiting:
            self._reply(rank, BARRIER_OUT)

    def conclude(self, rank: int, request: DynamicRequest, result: str | None) -> None:
        """`result` is None for a failure; after a lookup, it is the port."""
        self._reply(rank, request.reply(result))

    def hang_up(self, rank: int) -> None:
        if sock := self._sockets.pop(rank, None):
            self._loop.remove_reader(sock)
            sock.close()
            self._one_has_left = True
            self._hooks.on_hang_up(rank)

    def close(self) -> None:
        for rank in list(self._sockets):
            self.hang_up(rank)

    def _read(self, rank: int, buffer: bytearray) -> None:
        try:
            data, sender = _receive(self._sockets[rank])
        except BlockingIOError:
            return
        except OSError:
            data, sender = b"", 0
        *lines, buffer[:] = (buffer + data).split(b"\n")
        self.last_heard[rank] = self._loop.time()
        for line in lines:
            is_first = not self._responder.starts[rank]
            if (reply := self._answer(rank, sender, line)) and is_first and is_init(line):
                self._start_together(rank, reply)
            elif reply:
                self._reply(rank, reply)
        self._has_met &= bool(self._responder.running)
        if not data or len(buffer) > LINE_LIMIT:
            self.hang_up(rank)
        if self._one_has_left and 0 < len(self.waiting) < self._served:
            self._hooks.on_broken_barrier()

    def _answer(self, rank: int, sender: int, line: bytearray) -> bytes:
        """A rank's children inherit its socket. While its MPI runs, none of them may start another there."""
        if (rank in self._spawns or line.startswith(_DYNAMIC)) and self._takes_dynamic(rank, line):
            return b""
        if is_init(line):
            owner = self._owners.get(rank, 0)
            if rank in self._responder.running and owner not in (0, sender) and _is_alive(owner):
                self._refused.add(sender)
                return INIT_REFUSED
            self._owners[rank] = sender
            self._refused.discard(sender)
        # What follows a refusal is an abort, which is not the rank's.
        return b"" if sender in self._refused else self._responder.reply(rank, line)

    def _takes_dynamic(self, rank: int, line: bytearray) -> bool:
        from dlaunch.collectives.pmi import dynamic  # few jobs come this far

        request: DynamicRequest | None
        if rank in self._spawns or dynamic.begins_spawn(line):
            if not (request := self._spawns.setdefault(rank, dynamic.SpawnReader()).feed(line)):
                return True
            del self._spawns[rank]
        elif not (request := dynamic.read_name_request(line)):
            return False
        if self._hooks.on_request:
            self._hooks.on_request(rank, request)
        else:
            self.conclude(rank, request, None)
        return True

    def _start_together(self, rank: int, reply: bytes) -> None:
        """MPICH spins until all the node's ranks are in MPI_Init, on cores that the late ones may need."""
        self._held[rank] = reply
        if len(self._responder.starts) == self._served:
            self._release_held()
        elif len(self._held) == 1:
            self._loop.call_later(_HOLD_SECONDS, self._release_held)

    def _release_held(self) -> None:
        while self._held:
            self._reply(*self._held.popitem())

    def _reply(self, rank: int, reply: bytes) -> None:
        if sock := self._sockets.get(rank):
            with contextlib.suppress(OSError):
                sock.send(reply)

    def _enter_barrier(self, rank: int) -> None:
        self.waiting[rank] = self._loop.time()
        if self.call_of(rank) == FINALIZE:
            self._hooks.on_finalize()
        self._check_barrier()

    def _check_barrier(self) -> None:
        if len(self.waiting) + len(self._excused) == self._served:
            self._hooks.on_barrier(self._responder.publish())


def _receive(sock: socket.socket) -> tuple[bytes, int]:
    """Bytes from one process, and its pid, or 0 if the socket does not tell."""
    data, ancillary, _, _ = sock.recvmsg(LINE_LIMIT, socket.CMSG_SPACE(_CREDENTIALS.size))
    told = ancillary and len(ancillary[0][2]) == _CREDENTIALS.size
    return data, _CREDENTIALS.unpack(ancillary[0][2])[0] if told else 0


def _is_alive(pid: int) -> bool:
    try:
        with contextlib.suppress(PermissionError):
            os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
