"""Runs a group's collectives in the order of their calls, and holds them to torch's timeout.

A blocking call runs on the caller's thread if nothing is ahead of it. The rest run on the group's own thread,
so that they overlap with computation, and ranks may start calls on different groups in different orders.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import Any, NamedTuple, NoReturn

from dlaunch.collectives import shutdown
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.group import Group, mark_in_step
from dlaunch.collectives.shutdown import ExitStage, at_exit, end_process
from dlaunch.launcher import formatting
from dlaunch.torch.calls import Call
from dlaunch.torch.work import QueuedWork, Work

_FORKED = "a process group works only in the rank's own process, not in a forked child"
_NOT_SITES = ("dlaunch.", "torch.", "typing_extensions", "threading")

_open: dict[WorkQueue, None] = {}


class _Running(NamedTuple):
    name: str
    began: float
    caller: QueuedWork | int  # its handle, or the thread that blocks in it


class WorkQueue:
    def __init__(self, group: Group, timeout: float) -> None:
        self._group, self.timeout = group, timeout
        self._queue: SimpleQueue[tuple[QueuedWork, Callable[[], None]] | None] = SimpleQueue()
        self._unfinished: dict[QueuedWork, None] = {}
        self._worker: threading.Thread | None = None
        self._running: _Running | None = None
        self._changed = threading.Event()  # for the watchdog
        _open[self] = None
        at_exit(ExitStage.WORK, _close_all)
        if group.size > 1:
            threading.Thread(target=self._watch, name="dlaunch-torch-timeout", daemon=True).start()

    def call(self, name: str, call: Call, block: bool, timeout: float | None) -> Work:
        """After `timeout` a wait raises, and the call stays under way."""
        if self._is_next(block and timeout is None):
            self._watched(name, threading.get_ident(), self._perform, name, call)
            return Work(call.results)
        work = QueuedWork(name, call.results, self._group.ranks, timeout)
        self._enqueue(work, partial(self._perform, name, call))
        if block:
            work.wait()
        return work

    def refuse(self, name: str, fault: Exception, *, block: bool) -> NoReturn:
        """Raise `fault`, and in the call's turn make the peers raise. Else they would take the next call."""
        mark_in_step(fault)
        if self._is_next(block):
            self._watched(name, threading.get_ident(), self._group.refuse, name, fault)
        else:
            self._enqueue(QueuedWork(name, [], ()), partial(self._group.refuse, name, UsageError(fault)))
        raise fault

    def set_timeout(self, timeout: float) -> None:
        self.timeout = timeout
        self._changed.set()

    def close(self, limit: float | None = None) -> None:
        """Calls under way get `limit` seconds, or their timeout, unless the script has given them up."""
        if self._group.unusable:
            return
        self._queue.put(None)
        if self._worker and not self._unfinished:
            self._worker.join()
        elif self._worker and limit != 0 and not self._is_abandoned():
            self._worker.join(limit)
            if limit and self._worker.is_alive():
                sys.stdout.flush()
                end_process(
                    f"rank {self._group.job_rank} is exiting with an asynchronous collective under way, "
                    f"and a peer has not made the call in {limit:g} s; call wait() first"
                )
        self._group.disable("this process group has been destroyed")
        del _open[self]
        self._changed.set()
        if messages := sys.modules.get("dlaunch.torch.messages"):  # loaded by the first send or receive
            messages.cancel_receives(self._group)
        if not self._unfinished:
            self._group.host.close()

    def _is_abandoned(self) -> bool:
        return any(work.given_up and not work.is_completed() for work in list(self._unfinished))

    def _is_next(self, block: bool) -> bool:
        # A future's callback runs on the worker, and may wait for a collective of its own.
        return (block and not self._unfinished) or threading.current_thread() is self._worker

    def _enqueue(self, work: QueuedWork, action: Callable[[], None]) -> QueuedWork:
        self._group.check_usable()
        if self._worker is None:
            self._worker = threading.Thread(target=self._serve, name="dlaunch-torch", daemon=True)
            self._worker.start()
        self._unfinished[work] = None
        self._queue.put((work, action))
        return work

    def _watched(self, name: str, caller: QueuedWork | int, action: Callable[..., None], *args: Any) -> None:
        self._running = _Running(name, monotonic(), caller)
        try:
            action(*args)
        finally:
            self._running = None

    def _perform(self, name: str, call: Call) -> None:
        group = self._group
        if call.terms or group.checked:
            group.compare(name, call.describe(name))
        group.run(name, call.step, group.host, *call.args)

    def _serve(self) -> None:
        while job := self._queue.get():
            work, action = job
            error = None
            try:
                self._watched(work.name, work, action)
            except Exception as failure:
                error = failure
            work.finish(error)
            del self._unfinished[work]
            del job, work, action, error  # or their tensors would live until the next call

    def _watch(self) -> None:
        """MPI cannot cancel a collective, so the process ends, as under torch's NCCL watchdog."""
        while not self._group.unusable:
            self._changed.wait(self._end_if_overdue())
            self._changed.clear()

    def _end_if_overdue(self) -> float:
        """Returns the seconds until the next look."""
        if (running := self._running) is None:
            return self.timeout
        name, began, caller = running
        limit = max(self.timeout, getattr(caller, "timeout", None) or 0)
        if (left := began + limit - monotonic()) <= 0:
            file, line = caller.called_at if isinstance(caller, QueuedWork) else _call_site_of(caller)
            end_process(
                f"rank {self._group.job_rank} has waited in torch's {name} for the group's timeout of "
                f"{limit:g} s{self._members()}: a peer has not made the call at {file}:{line}"
            )
        return min(left, self.timeout)

    def _members(self) -> str:
        """The agent reads this, so as not to name a rank outside the group as the one awaited."""
        is_world = str(self._group.size) == os.environ.get("WORLD_SIZE")
        return "" if is_world else f" (the group has ranks {formatting.ranges(self._group.ranks)})"


def _call_site_of(thread: int) -> tuple[str, int]:
    frame = sys._current_frames()[thread]
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_SITES):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _close_all() -> None:
    """A thread that is inside torch when the interpreter ends aborts the process."""
    for queue in list(_open):
        queue.close(0 if hasattr(sys, "last_value") else shutdown.GRACE_SECONDS)  # 0 after an exception


def _disable_all() -> None:
    for queue in _open:
        queue._group.disable(_FORKED)
        for work in queue._unfinished:
            work.disown(UsageError(_FORKED))
    _open.clear()


os.register_at_fork(after_in_child=_disable_all)
