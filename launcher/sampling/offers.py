"""A rank's Python processes whose memory may be read: see child/probe/memory_access.py and search.py."""

from __future__ import annotations

import asyncio
import itertools
import os
import resource
import socket
import threading
import weakref

from dlaunch.launcher.child.probe.memory_access import OFFER

_MOST_PROCESSES = 65  # a rank and its children. Each takes one of the agent's descriptors.


class Offer:
    def __init__(
        self, memory: int, pid: int, version: int = 0, thread_state: int = 0, code_type: int = 0
    ) -> None:
        self.memory, self.pid = memory, pid
        self.version, self.thread_state, self.code_type = version, thread_state, code_type
        self.command: str | None = None  # when the search found it, if it made no offer itself
        weakref.finalize(self, os.close, memory)  # not before a thread that reads it has done

    def has_ended(self) -> bool:
        try:
            os.kill(self.pid, 0)
        except (OSError, OverflowError):
            return True
        return False


class Offers:
    def __init__(self) -> None:
        # The rank's outermost Python has place 0. The next epoch's workers take the places of the last one's.
        # Threads read this, so it is replaced and never changed.
        self.by_place: dict[int, Offer] = {}
        self.was_denied = False  # the search, for lack of ptrace rights
        self._adding = threading.Lock()
        self._socket: socket.socket | None = None

    def listen(self) -> int:
        """Returns the rank's end."""
        self._socket, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket, self._receive, self._socket)
        return theirs.detach()

    def _receive(self, ours: socket.socket) -> None:
        try:
            message, fds, _, _ = socket.recv_fds(ours, OFFER.size + 1, 1)
        except OSError:
            return
        for fd in fds:
            os.set_inheritable(fd, False)
            if len(message) == OFFER.size:
                self.add(Offer(fd, *OFFER.unpack(message)))
            else:  # a script may write anything to any descriptor
                os.close(fd)

    def add(self, offer: Offer) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        has_room = limit == resource.RLIM_INFINITY or offer.memory < limit // 2  # the rest are the job's
        with self._adding:
            kept = {place: old for place, old in self.by_place.items() if not old.has_ended()}
            if same := [place for place, old in kept.items() if old.pid == offer.pid]:
                kept[same[0]] = offer
            elif not kept or (has_room and len(kept) < _MOST_PROCESSES):
                kept[next(place for place in itertools.count() if place not in kept)] = offer
            self.by_place = kept

    def remove(self, offer: Offer) -> None:
        with self._adding:
            self.by_place = {place: old for place, old in self.by_place.items() if old is not offer}

    def close(self) -> None:
        if self._socket:
            self._loop.remove_reader(self._socket)
            self._socket.close()
        self._socket, self.by_place = None, {}
