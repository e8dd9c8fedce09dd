"""Runs a group's collectives in the order of their calls, and holds them to torch's timeout.

A blocking call runs on the caller's thread if nothing is ahead of it. The rest run on the group's own thread,
so that they overlap with computation, and ranks may start calls on different groups in different orders.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from queue import SimpleQueue
from time import monotonic
from typing import Any

import torch
import torch.distributed as dist

from dlaunch.collectives import shutdown
from dlaunch.collectives.errors import CommunicationError
from dlaunch.collectives.group import Group
from dlaunch.collectives.progress import call_site
from dlaunch.collectives.shutdown import ExitStage, at_exit, end_process

Step = Callable[..., None]  # takes the engine, then the call's arguments

_open: dict[WorkQueue, None] = {}


class Work(dist.Work):  # type: ignore[misc]
    """torch's handle of a call. This one has ended already, on the caller's thread."""

    def __init__(self, results: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._results = results

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return list(self._results)

    def get_future(self) -> torch.futures.Future:
        future = torch.futures.Future()
        future.set_result(self.result())
        return future


class QueuedWork(Work):
    """Of a call that runs on its group's thread."""

    def __init__(self, name: str, results: Sequence[torch.Tensor]) -> None:
        super().__init__(results)
        self.name = name
        self.called_at = call_site()  # for a stall report
        self.given_up = False  # a wait for it has timed out
        self._error: BaseException | None = None
        self._done = threading.Event()
        self._future = torch.futures.Future()

    def finish(self, error: BaseException | None) -> None:
        self._error = error
        self._done.set()
        self._future.set_result(None)  # which runs the callbacks

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._done.wait(limit := seconds(timeout)):
            self.given_up = True
            raise CommunicationError(f"{self.name} timed out after {limit:g} s: a peer has not made the call")
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._done.is_set()

    def exception(self) -> BaseException | None:
        return self._error

    def get_future(self) -> torch.futures.Future:
        # Only an error raised in a callback reaches torch's C++. It would take set_exception's for a value.
        results, failed = list(self._results), self.exception

        def outcome(_: torch.futures.Future) -> list[torch.Tensor]:
            if error := failed():
                raise error
            return results

        return self._future.then(outcome)


def seconds(timeout: timedelta | None) -> float | None:
    """To torch, zero is no limit and a negative one is unset."""
    if timeout is None or timeout <= timedelta(0):
        return None
    return min(timeout.total_seconds(), threading.TIMEOUT_MAX)


class WorkQueue:
    def __init__(self, group: Group, timeout: float) -> None:
        self._group, self.timeout = group, timeout
        self._queue: SimpleQueue[tuple[QueuedWork, Step, Sequence[Any]] | None] = SimpleQueue()
        self._unfinished: dict[QueuedWork, None] = {}
        self._worker: threading.Thread | None = None
        self._running: tuple[str, float] | None = None  # the call's name, and when it began
        self._changed = threading.Event()  # for the watchdog
        _open[self] = None
        at_exit(ExitStage.WORK, _close_all)
        if group.size > 1:
            threading.Thread(target=self._watch, name="dlaunch-torch-timeout", daemon=True).start()

    def call(self, name: str, results: Sequence[torch.Tensor], block: bool, step: Step, *args: Any) -> Work:
        # A future's callback runs on the worker, and may wait for a collective of its own.
        if (block and not self._unfinished) or threading.current_thread() is self._worker:
            self._perform(name, step, args)
            return Work(results)
        self._group.check_usable()
        if self._worker is None:
            self._worker = threading.Thread(target=self._serve, name="dlaunch-torch", daemon=True)
            self._worker.start()
        work = QueuedWork(name, results)
        self._unfinished[work] = None
        self._queue.put((work, step, args))
        return work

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
        if not self._unfinished:
            self._group.host.close()

    def _is_abandoned(self) -> bool:
        return any(work.given_up and not work.is_completed() for work in list(self._unfinished))

    def _perform(self, name: str, step: Step, args: Sequence[Any]) -> None:
        group, self._running = self._group, (name, monotonic())
        try:
            if group.checked:
                group.compare(name, _describe(name, args))
            group.run(name, step, group.host, *args)
        finally:
            self._running = None

    def _serve(self) -> None:
        while job := self._queue.get():
            work, step, args = job
            error = None
            try:
                self._perform(work.name, step, args)
            except Exception as failure:
                error = failure
            work.finish(error)
            del self._unfinished[work]
            del job, work, args, error  # or their tensors would live until the next call

    def _watch(self) -> None:
        """A wait inside MPI cannot be interrupted, so the process ends, as under torch's NCCL watchdog."""
        while not self._group.unusable:
            name, began = self._running or ("", monotonic())
            left = began + self.timeout - monotonic()
            if name and left <= 0:
                end_process(
                    f"rank {self._group.job_rank} has waited in torch's {name} for the group's timeout of "
                    f"{self.timeout:g} s: a peer has not made the call. `dlaunch --stall-timeout` says which"
                )
            self._changed.wait(left)
            self._changed.clear()


def _describe(name: str, args: Sequence[Any]) -> str:
    """What must agree: the whole tensor's size and dtype, the op and the root."""
    terms = [repr(arg) for arg in args if type(arg) in (str, int)]
    if args and isinstance(args[0], torch.Tensor) and name != "all_gather":
        terms.insert(0, f"{args[0].numel()} of {args[0].dtype}")
    elif lists := [arg for arg in args if isinstance(arg, list)]:
        terms.insert(0, f"{[tensor.numel() for tensor in lists[0]]} of {lists[0][0].dtype}")
    return f"{name}({', '.join(terms)})"


def _close_all() -> None:
    """A thread that is inside torch when the interpreter ends aborts the process."""
    for queue in list(_open):
        queue.close(0 if hasattr(sys, "last_value") else shutdown.GRACE_SECONDS)  # 0 after an exception


def _disable_all() -> None:
    for queue in _open:
        queue._group.disable("a process group works only in the rank's own process, not in a forked child")
    _open.clear()


os.register_at_fork(after_in_child=_disable_all)
