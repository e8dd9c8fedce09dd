"""MPI's nonblocking requests on one communicator, with waits that end when a member aborts the group.

A blocking call of MPI's cannot be ended from outside, so the engine makes none.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import starmap
from time import monotonic
from typing import Any

from mpi4py import MPI

from dlaunch.collectives.engines.engine import Abort
from dlaunch.collectives.shutdown import ExitStage, at_exit

ABORT_TAG = 0

_NOTICE = struct.Struct("3q?")  # the group's epoch, then an Abort
_TESTS_PER_PROBE = 64
_SLOW_TESTS = 3
_SETTLE_SECONDS = 0.25

Batch = list[MPI.Request]
SCRATCH = object()  # as `memory`: the calls use none of the script's

# MPI may use the memory of these until it ends, which is after Python does.
_aborted: list[Requests] = []
_discarding: Batch = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object((_aborted, _discarding)))


class Requests:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self.epoch = 0  # tells this group from earlier ones that had its context
        self.aborted: Abort | None = None
        self._aborted_at = 0.0
        self.has_lost_member = False  # then each of the others finds that out, and aborts for itself
        self._under_way: dict[int, tuple[Batch, object, object]] = {}

    def start(
        self, post: Callable[..., MPI.Request], calls: Sequence[Sequence[Any]], memory: object = None
    ) -> Batch:
        """Post each call. `memory` is what they use by its bare address."""
        if self.aborted:
            raise self.aborted.error()
        batch: Batch = []
        self._under_way[id(batch)] = batch, memory, calls  # not every request holds its buffers
        batch.extend(starmap(post, calls))  # all in C, so no signal handler can make us lose a request
        return batch

    def run(self, post: Callable[..., MPI.Request], *arguments: Any, memory: object = None) -> None:
        self.wait(self.start(post, (arguments,), memory))

    def wait(self, batch: Batch) -> None:
        try:
            for request in batch:
                if not request.Test():
                    self.wait_until(request.Test, request)
        except BaseException:
            if self.aborted:
                self._settle()
            raise
        self._under_way.pop(id(batch), None)

    def wait_until(self, is_done: Callable[[], bool], request: MPI.Request | None = None) -> None:
        """By testing, since MPI's Waitany feels no signal, and keeps its core from a peer that needs it."""
        slow, switch_interval = 0, sys.getswitchinterval()
        while not self.aborted:
            for _ in range(_TESTS_PER_PROBE):
                began = monotonic()
                if is_done():
                    return
                # Beside a busy thread each test waits for the GIL, and a large transfer needs thousands.
                slow = slow + 1 if monotonic() - began > switch_interval else 0
                if slow >= _SLOW_TESTS and request and not self.poll():
                    self._wait_without_gil(request)
                os.sched_yield()
            self.poll()
        raise self.aborted.error()

    def _wait_without_gil(self, request: MPI.Request) -> None:
        # Not from ANY_SOURCE, with which MPICH over UCX misses a message that has already arrived.
        notices = [bytearray(_NOTICE.size) for _ in range(self._comm.Get_size())]
        batch = self.start(self._comm.Irecv, [(data, rank, ABORT_TAG) for rank, data in enumerate(notices)])
        try:
            MPI.Request.Waitany([request, *batch])
        finally:
            for receive in filter(None, batch):
                receive.Cancel()
            MPI.Request.Waitall(batch)
            del self._under_way[id(batch)]
            for notice in filter(any, notices):
                self._hear(notice)

    def poll(self) -> Abort | None:
        """The first abort that this rank has made or heard of."""
        while not self.aborted and (message := self._comm.Improbe(MPI.ANY_SOURCE, ABORT_TAG)):
            message.Recv(notice := bytearray(_NOTICE.size))
            self._hear(notice)
        return self.aborted

    def abort(self, abort: Abort, *, tell_all: bool = True) -> None:
        if self.aborted:
            return
        notice = _NOTICE.pack(self.epoch, *abort)
        if tell_all and not self.has_lost_member:  # UCX can crash on a send to it
            with suppress(MPI.Exception):  # a peer may have died unnoticed
                # This rank last: its notice ends another thread's wait, whose next call must not overtake.
                ranks = sorted(range(self._comm.Get_size()), key=self._comm.Get_rank().__eq__)
                self.start(self._comm.Isend, [(notice, rank, ABORT_TAG) for rank in ranks])
        self._hear(notice)
        self._settle()

    def _hear(self, notice: bytes | bytearray) -> None:
        epoch, *abort = _NOTICE.unpack(notice)
        if epoch == self.epoch and not self.aborted:
            _aborted.append(self)
            at_exit(ExitStage.WORK, _discard_late_messages)
            self._aborted_at = monotonic()
            self.aborted = Abort(*abort)

    def _settle(self) -> None:
        """MPI cannot cancel a collective. One that can still end should, before its arrays are used again."""
        deadline = self._aborted_at + _SETTLE_SECONDS
        batch = [
            each
            for part, memory, _ in list(self._under_way.values())
            if memory is not SCRATCH
            for each in part
        ]
        with suppress(MPI.Exception):
            while not all(request.Get_status() for request in batch) and monotonic() < deadline:
                os.sched_yield()

    def discard_messages(self) -> None:
        """Those that have arrived, and that nobody has received."""
        status = MPI.Status()
        while message := self._comm.Improbe(MPI.ANY_SOURCE, MPI.ANY_TAG, status):
            if status.Get_tag() == ABORT_TAG:
                message.Recv(notice := bytearray(_NOTICE.size))
                self._hear(notice)
                continue
            # Not waited for, since a long message needs its sender.
            _discarding.append(message.Irecv(bytearray(status.Get_count(MPI.BYTE))))
        _discarding[:] = [request for request in _discarding if not request.Test()]


def _discard_late_messages() -> None:
    """Those of calls that an abort has ended. UCX would warn of each piece as MPI ends."""
    for requests in list(_aborted):
        if not MPI.Is_finalized() and not requests.has_lost_member:
            with suppress(MPI.Exception):
                requests.discard_messages()
