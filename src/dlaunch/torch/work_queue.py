"""Runs a group's collectives in the order of their calls, and holds them to torch's timeout.

A blocking call runs on the caller's thread if nothing is ahead of it. The rest run on the group's own thread,
so that they overlap with computation, and ranks may start calls on different groups in different orders.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from dlaunch.collectives import shutdown
from dlaunch.collectives.errors import CommunicationError, UsageError
from dlaunch.collectives.group import Group, mark_in_step
from dlaunch.collectives.progress import call_site, threads_call
from dlaunch.collectives.shutdown import ExitStage, at_exit, end_process
from dlaunch.launcher import formatting
from dlaunch.torch.calls import Call
from dlaunch.torch.work import QueuedWork, Work, ended, seconds

if TYPE_CHECKING:
    from dlaunch.collectives.external.departures import Departures

_FORKED = "a process group works only in the rank's own process, not in a forked child"
_NO_LIMIT = min(1e8, threading.TIMEOUT_MAX)
_DEPARTURES_PERIOD = 1.0
_WAITING_SECONDS = 0.3  # a rank that comes after a timeout hears of it sooner than this

_open: dict[WorkQueue, None] = {}


class _Running(NamedTuple):
    name: str
    began: float
    number: int  # from 1, the same on all ranks
    work: QueuedWork | None  # None if its caller blocks in it


class WorkQueue:
    def __init__(self, group: Group, timeout: float, departures: Departures | None) -> None:
        self._group, self.timeout, self.departures = group, timeout, departures
        self._begun = 0
        self._queue: SimpleQueue[tuple[QueuedWork, Callable[[], None]] | None] = SimpleQueue()
        self._unfinished: dict[QueuedWork, None] = {}
        self._worker: threading.Thread | None = None
        self._running: _Running | None = None
        self._turn = threading.RLock()  # for calls from several threads; a signal handler's is refused
        self._failure = ""  # after a timeout or a peer's end: the error of every call
        self.peers = group.ranks  # for the verdict on a timeout
        self._watchdog: threading.Thread | None = None
        self._changed = threading.Event()  # for the watchdog
        _open[self] = None
        at_exit(ExitStage.WORK, _close_all)
        if group.size > 1:
            self._watchdog = threading.Thread(target=self._watch, name="dlaunch-torch-timeout", daemon=True)
            self._watchdog.start()
            if departures:
                departures.watch()

    def call(self, name: str, call: Call, block: bool, timeout: float | None) -> Work:
        """After `timeout` a wait raises, and the call stays under way."""
        if self._is_next(block and timeout is None):
            self._watched(name, None, self._perform, name, call)
            return Work(name, call.results)
        work = QueuedWork(name, call.results, self._group.ranks, timeout)
        self._enqueue(work, partial(self._perform, name, call))
        if block:
            work.wait()
        return work

    def refuse(self, name: str, fault: Exception, *, block: bool) -> NoReturn:
        """Raise `fault`, and in the call's turn make the peers raise. Else they would take the next call."""
        mark_in_step(fault)
        if self._is_next(block):
            self._watched(name, None, self._group.refuse, name, fault)
        else:
            self._enqueue(QueuedWork(name, [], ()), partial(self._group.refuse, name, UsageError(fault)))
        raise fault

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = limit_of(timeout)
        self._changed.set()

    def check_usable(self) -> None:
        self._group.check_open()
        if self._failure:
            raise CommunicationError(self._failure)
        self._group.check_usable()

    def close(self, limit: float | None = None) -> None:
        """Calls under way get `limit` seconds, or their timeout, unless the script has given them up."""
        if self._group.unusable:
            return
        self._queue.put(None)
        if self._worker and self._unfinished and limit != 0 and not self._is_abandoned():
            self._worker.join(limit)
            if limit and self._worker.is_alive():
                sys.stdout.flush()
                end_process(
                    f"rank {self._group.job_rank} is exiting with an asynchronous collective under way, "
                    f"and a peer has not made the call in {limit:g} s; call wait() first"
                )
        if self._running or not all(work.is_completed() for work in list(self._unfinished)):
            self._group.abort()  # or its thread would still be inside MPI when MPI ends
        if self._worker:
            self._worker.join(shutdown.GRACE_SECONDS)  # a callback may be stuck
        self._group.disable("this process group has been destroyed")
        del _open[self]
        if self.departures and not self._group.aborted:
            self.departures.finished[self._group.name] = self._begun
        self._changed.set()
        if self._watchdog:
            self._watchdog.join()
        if messages := sys.modules.get("dlaunch.torch.messages"):  # loaded by the first send or receive
            messages.cancel_receives(self._group)
        if not self._unfinished and not self._running:
            self._group.host.close()

    def _is_abandoned(self) -> bool:
        return any(work.given_up and not work.is_completed() for work in list(self._unfinished))

    def _is_next(self, block: bool) -> bool:
        # A future's callback runs on the worker, and may wait for a collective of its own.
        return (block and not self._unfinished) or threading.current_thread() is self._worker

    def _enqueue(self, work: QueuedWork, action: Callable[[], None]) -> QueuedWork:
        self.check_usable()
        if self._worker is None:
            self._worker = threading.Thread(target=self._serve, name="dlaunch-torch", daemon=True)
            self._worker.start()
        self._unfinished[work] = None
        self._queue.put((work, action))
        return work

    def _watched(self, name: str, work: QueuedWork | None, action: Callable[..., None], *args: Any) -> None:
        with self._turn:
            self._begun += 1
            outer, running = self._running, _Running(name, monotonic(), self._begun, work)
            try:
                self._running = running
                self._abort_if_in_vain(running, None)
                action(*args)
            except CommunicationError:
                self._abort_if_in_vain(running, None)  # a peer on this host may have known first
                self._note_timeout(running)
                if self._failure:
                    raise CommunicationError(self._failure) from None
                raise
            finally:
                self._running = outer

    def _perform(self, name: str, call: Call) -> None:
        group = self._group
        # A peer that has timed out has sent its part, so a small call would succeed on this rank alone.
        if not group.host.shares_memory and group.host.aborted():
            group.abort()
        if call.terms or group.checked:
            group.compare(name, call.describe(name))
        group.run(name, call.step, group.host, *call.args)

    def _serve(self) -> None:
        while job := self._queue.get():
            work, action = job
            error, threads_call.called_at = None, work.called_at
            try:
                self._watched(work.name, work, action)
            except Exception as failure:
                error = failure
            work.finish(error)
            del self._unfinished[work]
            del job, work, action, error  # or their tensors would live until the next call

    def _watch(self) -> None:
        """MPI cannot cancel a collective. So the group is aborted, as gloo closes its connections."""
        while not self._group.unusable and not self._group.aborted:
            running, left = self._running, self.timeout
            if running:
                limit = max(self.timeout, getattr(running.work, "timeout", None) or 0)
                if (left := running.began + limit - monotonic()) <= 0:
                    self._group.abort(timed_out=True)
                    return
                self._abort_if_in_vain(running, running.began)
            self._changed.wait(min(left, _DEPARTURES_PERIOD if self.departures else self.timeout))
            self._changed.clear()

    def _abort_if_in_vain(self, running: _Running, began: float | None) -> None:
        group = self._group
        if not self.departures or not group.mpi or self._failure:
            return
        if gone := self.departures.among(group.ranks, began, group.name, running.number):
            self._failure = f"{running.name} failed: {ended(gone)}"
            group.mpi.requests.has_lost_member = True
            group.abort()

    def _note_timeout(self, running: _Running) -> None:
        """After a call has failed. It has timed out if this rank was waiting when any rank's limit came."""
        aborted, waited = self._group.aborted, monotonic() - running.began
        if self._failure or not aborted or not aborted.timed_out:
            return
        if aborted.rank == self._group.rank or waited > _WAITING_SECONDS:
            file, line = running.work.called_at if running.work else call_site()
            self._failure = (
                f"{running.name} timed out after {min(waited, self.timeout):.3g} s, the group's timeout"
                f"{self._members()}: a peer has not made the call at {file}:{line}. "
                "The group is of no further use"
            )

    def _members(self) -> str:
        """The agent reads this, so as not to name a rank outside the group as the one awaited."""
        is_world = str(self._group.size) == os.environ.get("WORLD_SIZE")
        return "" if is_world else f" (the group has ranks {formatting.ranges(self._group.ranks)})"


def limit_of(timeout: timedelta) -> float:
    return min(seconds(timeout) or _NO_LIMIT, _NO_LIMIT)


def _close_all() -> None:
    """A thread that is inside torch when the interpreter ends aborts the process."""
    for queue in list(_open):
        queue.close(0 if shutdown.has_raised() else shutdown.GRACE_SECONDS)


def _disable_all() -> None:
    for queue in _open:
        queue._group.disable(_FORKED)
        queue._turn = threading.RLock()  # a thread that is gone may hold it
        for work in queue._unfinished:
            work.disown(UsageError(_FORKED))
    _open.clear()


os.register_at_fork(after_in_child=_disable_all)
