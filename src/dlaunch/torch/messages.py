"""Sends and receives, as MPI's nonblocking requests. Importing this module starts MPI."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from datetime import timedelta
from itertools import islice

import torch
from mpi4py import MPI

from dlaunch.collectives.errors import CommunicationError
from dlaunch.collectives.progress import call_site, inside
from dlaunch.torch.tensors import deliver, source, unsupported
from dlaunch.torch.work_queue import Work, seconds

_FIRST_TAG = 2  # the engine has those below
_MOST_BYTES = 2**31 - 1
_EAGER_SECONDS, _SLEEP_SECONDS = 0.05, 0.0002

# MPI uses their memory even if the caller drops the handle, and until it ends, which is after Python does.
_pending: dict[MessageWork, None] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_pending))
_unmatched: list[MessageWork] = []  # receives from any rank, oldest first
_lock = threading.RLock()  # two threads may not test one request


class MessageWork(Work):
    def __init__(
        self, comm: MPI.Intracomm, name: str, tensor: torch.Tensor, peer: int | None, tag: int, timeout: float
    ) -> None:
        """`name` is send or recv. Without a `peer`, any rank's message is taken."""
        super().__init__([tensor])
        last_tag = (MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 0) - _FIRST_TAG
        if not 0 <= tag <= last_tag:
            raise unsupported(f"tag {tag}, only 0 to {last_tag}")
        if tensor.nbytes > _MOST_BYTES:
            raise unsupported("messages of 2 GiB or more")
        self._name, self._peer, self._timeout = name, peer, timeout
        self.called_at = call_site()  # for a stall report
        self._buffer = source(tensor)
        self._error: CommunicationError | None = None
        self._comm, self._tag = comm, _FIRST_TAG + tag
        self._request: MPI.Request | None = None
        with _lock:
            for other in list(islice(_pending, 2)):  # in turn, so that dropped ones do not pile up
                if not other.is_completed():
                    _pending[other] = _pending.pop(other)
            _match_senders()
            if peer is None:
                _unmatched.append(self)
            else:
                self._post(peer)
            _pending[self] = None

    def is_completed(self) -> bool:
        with _lock:
            _match_senders()
            if self in _pending and self._has_ended():
                del _pending[self]
            return self not in _pending

    def _post(self, peer: int) -> None:
        start = self._comm.Isend if self._name == "send" else self._comm.Irecv
        memory = MPI.buffer.fromaddress(self._buffer.address, self._buffer.nbytes)
        self._peer, self._request = peer, start(memory, peer, self._tag)

    def _has_ended(self) -> bool:
        status = MPI.Status()
        try:
            if self._request is None or not self._request.Test(status):
                return False
        except MPI.Exception as error:
            self._fail(f"the peer has died, or its tensor is larger. MPI says: {error}")
        else:
            if self._name == "recv":
                self._take(status)
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        """By testing, since MPI's own wait takes no deadline, feels no signal and never rests."""
        limit, began = seconds(timeout) or self._timeout, time.monotonic()
        with inside(self._name):
            while not self.is_completed():
                waited = time.monotonic() - began
                if waited > limit:
                    raise CommunicationError(
                        f"{self._describe()} timed out after {limit:g} s: no matching call with this tag came"
                    )
                if waited < _EAGER_SECONDS:
                    os.sched_yield()
                else:
                    time.sleep(_SLEEP_SECONDS)
        if self._error:
            raise self._error
        return True

    def exception(self) -> BaseException | None:
        return self._error

    def get_future(self) -> torch.futures.Future:
        raise CommunicationError("as in gloo, a send or a receive has no future; call wait()")

    def _source_rank(self) -> int | None:
        return self._peer

    source_rank = _source_rank

    def _take(self, status: MPI.Status) -> None:
        if (arrived := status.Get_count(MPI.BYTE)) != self._buffer.nbytes:
            self._fail(f"{arrived} bytes arrived for a tensor of {self._buffer.nbytes}")
        else:
            deliver(self._buffer, self._results[0])

    def _fail(self, reason: str) -> None:
        self._error = CommunicationError(f"{self._describe()} failed: {reason}")

    def _describe(self) -> str:
        peer = "any rank" if self._peer is None else f"the group's rank {self._peer}"
        return f"send to {peer}" if self._name == "send" else f"recv from {peer}"


def _match_senders() -> None:
    """MPICH over UCX never completes a receive from ANY_SOURCE whose message has already arrived."""
    empty = []  # a message that arrives during the loop belongs to the older receive
    for message in list(_unmatched):
        status, route = MPI.Status(), (message._comm, message._tag)
        # A destroyed group's communicator is null, and so false.
        if (
            message._comm
            and route not in empty
            and message._comm.Iprobe(MPI.ANY_SOURCE, message._tag, status)
        ):
            _unmatched.remove(message)
            message._post(status.Get_source())
        else:
            empty.append(route)
