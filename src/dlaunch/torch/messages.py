"""Sends and receives, as MPI's nonblocking requests. Importing this module starts MPI.

Each is two of MPI's messages with one tag, which MPI keeps in order: a header, and the bytes.
The header has the dtype, the group's epoch and torch's tag. MPI has fewer tags than torch, so the large ones
share MPI's last, and the receiver matches those messages by their headers.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
from datetime import timedelta
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import torch
from mpi4py import MPI

from dlaunch.collectives.engines.mpi import FIRST_FREE_TAG
from dlaunch.collectives.errors import CommunicationError
from dlaunch.collectives.group import Group
from dlaunch.collectives.progress import call_site, inside
from dlaunch.torch.compiler import never_compiled
from dlaunch.torch.tensors import deliver, source, unsupported
from dlaunch.torch.work import Work, ended, seconds

if TYPE_CHECKING:
    from dlaunch.collectives.external.departures import Departures

# A new group may get the MPI context of a destroyed one, with its late messages. So each epoch shifts tags.
_TAG_SHIFT = 1_000_003
_PID = os.getpid()
_HEADER_BYTES = 64
_MOST_BYTES = 2**63 if MPI.Get_version() >= (4, 0) else 2**31 - 1
_EAGER_SECONDS, _SLEEP_SECONDS = 0.05, 0.0002

# MPI uses their memory even if the caller drops the handle, and until it ends, which is after Python does.
_pending: dict[MessageWork, None] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_pending))
_unmatched: list[MessageWork] = []  # receives from any rank or with a large tag, oldest first
_arrived: dict[Group, list[_Arrival]] = {}  # with a large tag, and not yet asked for
_given_up: set[MessageWork] = set()  # a wait has raised, and the script has not come back to them
_lock = threading.RLock()  # two threads may not test one request


class _Arrival(NamedTuple):
    peer: int
    header: bytearray
    data: MPI.Message

    def is_for(self, receive: MessageWork) -> bool:
        return receive._peer in (None, self.peer) and self.header.split()[2:] == [b"%d" % receive._torch_tag]


@never_compiled
class MessageWork(Work):
    def __init__(
        self,
        group: Group,
        name: str,
        tensor: torch.Tensor,
        peer: int | None,
        tag: int,
        timeout: float,
        departures: Departures | None,
    ) -> None:
        """`name` is send or recv. Without a `peer`, any rank's message is taken."""
        super().__init__(name, [tensor])
        last_tag = (MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 0) - FIRST_FREE_TAG
        if tensor.nbytes > _MOST_BYTES:
            raise unsupported("messages of 2 GiB or more on a library before MPI 4")
        self._name, self._peer, self._timeout = name, peer, timeout
        self._departures = departures
        self.called_at = call_site()  # for a stall report
        self._buffer = source(tensor)
        self._error: CommunicationError | None = None
        assert group.mpi
        self._group, self._mpi, self._comm = group, group.mpi, group.mpi.comm
        self._dtype, self._epoch = str(tensor.dtype), group.mpi.requests.epoch
        self._torch_tag, self._shares_tag = tag, tag >= last_tag
        self._tag = FIRST_FREE_TAG + (min(tag, last_tag) + self._epoch * _TAG_SHIFT) % (last_tag + 1)
        self._header = bytearray(f"{self._dtype} {self._epoch} {tag:d}".encode().ljust(_HEADER_BYTES))
        self._requests: list[MPI.Request] = []
        self._status = MPI.Status()
        if name == "send":  # UCX can crash on one to a rank that has ended
            self._check_peers(None)
        with _lock:
            for other in _given_up:
                self._refuse_after(other)
            for other in list(islice(_pending, 2)):  # in turn, so that dropped ones do not pile up
                if not other._advance():
                    _pending[other] = _pending.pop(other)
            _match_senders()
            _pending[self] = None
            if peer is None or (self._shares_tag and name == "recv"):
                _unmatched.append(self)
            else:
                self._post(peer)

    def _refuse_after(self, other: MessageWork) -> None:
        """A second try would send the tensor twice, or receive the message after the one that it means."""
        same_way = other._group is self._group and (other._name, other._torch_tag) == (
            self._name,
            self._torch_tag,
        )
        if same_way and (other._peer == self._peer or None in (other._peer, self._peer)):
            raise CommunicationError(
                f"an earlier {other._describe()} with this tag timed out or was interrupted, and still "
                "counts. Wait for its handle again, or use another tag or a new group"
            )

    @property
    def peers(self) -> tuple[int, ...]:
        """In the job, for the verdict on a timeout."""
        return self._group.ranks if self._peer is None else (self._group.ranks[self._peer],)

    def is_completed(self) -> bool:
        if os.getpid() != _PID:
            self._group.check_usable()
        with _lock:
            if is_over := self._advance():
                _given_up.discard(self)
            return is_over

    def _advance(self) -> bool:
        _match_senders()
        if self in _pending and self._has_ended():
            del _pending[self]
        return self not in _pending

    def _post(self, peer: int) -> None:
        start = self._comm.Isend if self._name == "send" else self._comm.Irecv
        memory = MPI.buffer.fromaddress(self._buffer.address, self._buffer.nbytes)
        try:
            self._peer, self._requests = (
                peer,
                [start(part, peer, self._tag) for part in (self._header, memory)],
            )
        except BaseException:
            self._group.abort()  # half of it may be on its way
            raise

    def _accept(self, arrival: _Arrival) -> None:
        memory = MPI.buffer.fromaddress(self._buffer.address, self._buffer.nbytes)
        self._peer, self._header = arrival.peer, arrival.header
        self._requests = [MPI.Request(), arrival.data.Irecv(memory)]

    def _has_ended(self) -> bool:
        if not self._requests or not self._requests[0].Test():
            return False
        try:
            if not self._requests[1].Test(self._status):
                return False
        except MPI.Exception as error:
            self._fail(self._mismatch() or f"the peer has died, or its tensor is larger. MPI says: {error}")
        else:
            if self._name == "recv":
                self._take()
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            with inside(self._name):
                self._wait(seconds(timeout) or self._timeout)
        except BaseException:
            with _lock:
                _given_up.add(self)
            raise
        if self._error:
            raise self._error
        return True

    def _wait(self, limit: float) -> None:
        """By testing, since MPI's own wait takes no deadline, feels no signal and never rests."""
        began = time.monotonic()
        while not self.is_completed():
            waited = time.monotonic() - began
            if waited > limit:
                raise CommunicationError(
                    f"{self._describe()} timed out after {limit:g} s: no matching call with this tag came"
                )
            if waited < _EAGER_SECONDS:
                os.sched_yield()
            elif aborted := self._mpi.aborted():
                raise aborted.error()
            else:
                self._check_peers(began)
                time.sleep(_SLEEP_SECONDS)

    def _check_peers(self, began: float | None) -> None:
        """Raise if every rank that could match this call has ended."""
        gone = self._departures.among(self.peers, began) if self._departures else []
        if gone and len(gone) == len(self.peers) - (self._peer is None):
            raise CommunicationError(f"{self._describe()} failed: {ended(gone)}")

    def exception(self) -> BaseException | None:
        return self._error

    def get_future(self) -> torch.futures.Future:
        raise CommunicationError("as in gloo, a send or a receive has no future; call wait()")

    def source_rank(self) -> int | None:
        return self._peer

    def _mismatch(self) -> str:
        sent, epoch, *_ = self._header.decode(errors="replace").split(" ")
        if epoch != str(self._epoch):
            return "the message that came was sent in a group that has been destroyed"
        return "" if sent == self._dtype else f"it sent {sent}, and the tensor here is {self._dtype}"

    def _take(self) -> None:
        if mismatch := self._mismatch():
            self._fail(mismatch)
        elif self._status.Is_cancelled():
            self._fail("this process group has been destroyed")
        elif (arrived := self._status.Get_count(MPI.BYTE)) != self._buffer.nbytes:
            self._fail(f"{arrived} bytes arrived for a tensor of {self._buffer.nbytes}")
        else:
            deliver(self._buffer, self._results[0])

    def _fail(self, reason: str) -> None:
        self._error = CommunicationError(f"{self._describe()} failed: {reason}")

    def _describe(self) -> str:
        peer = "any rank" if self._peer is None else f"the group's rank {self._peer}"
        return f"send to {peer}" if self._name == "send" else f"recv from {peer}"


def cancel_receives(group: Group) -> None:
    """Before it closes, or they could take the messages of a later group that gets its MPI context."""
    with _lock:
        _given_up.difference_update([message for message in _given_up if message._group is group])
        for message in list(_pending):
            if message._group is not group or message._name != "recv" or message._advance():
                continue
            if message in _unmatched:
                _unmatched.remove(message)
                del _pending[message]
                message._fail("this process group has been destroyed")
            elif not message._requests[0].Test():
                for request in message._requests:
                    request.Cancel()
        _arrived.pop(group, None)


def _match_senders() -> None:
    """MPICH over UCX never completes a receive from ANY_SOURCE whose message has already arrived."""
    empty = []  # a message that arrives during the loop belongs to the older receive
    for message in list(_unmatched):
        status, route = MPI.Status(), (message._comm, message._tag)
        if message._shares_tag:
            arrived = _arrived.setdefault(message._group, [])
            if route not in empty:
                _collect(*route, arrived)
                empty.append(route)
            if found := [index for index, arrival in enumerate(arrived) if arrival.is_for(message)]:
                _unmatched.remove(message)
                message._accept(arrived.pop(found[0]))
        elif route not in empty and message._comm.Iprobe(MPI.ANY_SOURCE, message._tag, status):
            _unmatched.remove(message)
            message._post(status.Get_source())
        else:
            empty.append(route)


def _collect(comm: MPI.Intracomm, tag: int, arrived: list[_Arrival]) -> None:
    status = MPI.Status()
    while first := comm.Improbe(MPI.ANY_SOURCE, tag, status):
        peer, header = status.Get_source(), bytearray(status.Get_count(MPI.BYTE))
        first.Recv(header)
        arrived.append(_Arrival(peer, header, comm.Mprobe(peer, tag)))  # the sender posts both at once
