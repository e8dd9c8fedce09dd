"""The processes of one rank that have offered their memory for reading: see child/memory_access.py."""

from __future__ import annotations

import asyncio
import itertools
import os
import resource
import socket
import weakref

from dlaunch.launcher.child.memory_access import OFFER

MOST_PROCESSES = 65  # a rank and its children. Each takes one of the agent's descriptors.


class Offer:
    def __init__(self, message: bytes, memory: int) -> None:
        self.pid, self.version, self.thread_state, self.code_type = OFFER.unpack(message)
        self.memory = memory
        weakref.finalize(self, os.close, memory)  # not before a thread that reads it has done

    def is_there(self) -> bool:
        try:
            os.kill(self.pid, 0)
        except (OSError, OverflowError):
            return False
        return True


class Offers:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        self.their_end = theirs.detach()
        # The rank has place 0. The next epoch's workers take the places of the last one's. Threads read
        # this, so it is replaced and never changed.
        self.by_place: dict[int, Offer] = {}
        self._socket.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket, self._receive)

    def _receive(self) -> None:
        try:
            message, fds, _, _ = socket.recv_fds(self._socket, OFFER.size + 1, 1)
        except OSError:
            return
        for fd in fds:
            os.set_inheritable(fd, False)
            if len(message) == OFFER.size:
                self._add(Offer(message, fd))
            else:  # a script may write anything to any descriptor
                os.close(fd)

    def _add(self, offer: Offer) -> None:
        kept = {place: old for place, old in self.by_place.items() if place == 0 or old.is_there()}
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        has_room = limit == resource.RLIM_INFINITY or offer.memory < limit // 2  # the rest are the job's
        if not kept or (has_room and len(kept) < MOST_PROCESSES):
            kept[next(place for place in itertools.count() if place not in kept)] = offer
        self.by_place = kept

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket)
            self._socket.close()
        self.by_place = {}
