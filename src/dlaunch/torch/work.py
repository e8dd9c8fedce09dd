"""torch's handles of collectives."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from dlaunch.collectives.errors import CommunicationError
from dlaunch.collectives.progress import call_site

_ZERO = timedelta(0)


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

    def __init__(
        self, name: str, results: Sequence[torch.Tensor], peers: Sequence[int], timeout: float | None = None
    ) -> None:
        super().__init__(results)
        self.peers = peers  # in the job, for the verdict on a timeout
        self.name, self.timeout = name, timeout  # the call's own, for a wait that has none
        self.called_at = call_site()  # for a stall report
        self.given_up = False  # a wait for it has timed out
        self._error: BaseException | None = None
        self._done = threading.Event()
        self._future = torch.futures.Future()

    def finish(self, error: BaseException | None) -> None:
        self._error = error
        self._done.set()
        self._future.set_result(None)  # which runs the callbacks

    def disown(self, error: BaseException) -> None:
        """In a forked child, which lacks the thread that would finish it, and may have its lock held."""
        self._error, self._done = error, threading.Event()
        self._done.set()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._done.wait(limit := seconds(timeout) or self.timeout):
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
    if timeout is None or timeout <= _ZERO:
        return None
    return min(timeout.total_seconds(), threading.TIMEOUT_MAX)
