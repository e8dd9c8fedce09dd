"""torch's handles of collectives."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dlaunch.collectives.errors import CommunicationError, UsageError
from dlaunch.collectives.progress import call_site
from dlaunch.torch.compiler import never_compiled
from dlaunch.torch.cpu_backend import lacking

_ZERO = timedelta(0)
_OP_TYPES = {
    "all_to_all": "ALLTOALL",
    "all_to_all_single": "ALLTOALL_BASE",
    "all_gather_into_tensor": "_ALLGATHER_BASE",
    "reduce_scatter_tensor": "_REDUCE_SCATTER_BASE",
}
_WAIT_THEN_RETURN = """
def typed(done: Future[Any], results: List[Tensor]):
    torch.wait(done)
    return results
"""


@never_compiled
class Work(dist.Work):  # type: ignore[misc]
    """torch's handle of a call. This one has ended already, on the caller's thread."""

    def __init__(self, name: str, results: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.name, self._results = name, results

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

    def get_future(self) -> Any:
        # DDP's built-in FP16 hook, in C++, takes only a list of C++'s own, which TorchScript alone can make.
        if self._results and self._results[0].dtype is torch.float16:
            caller = sys._getframe().f_back
            if caller is None or "get_future" not in caller.f_code.co_names:
                return torch._C.fork(_scripts().typed, self._outcome(), list(self._results))
        return self._outcome()

    def boxed(self) -> Any:
        return dist.ProcessGroup.barrier(_Holder(self), dist.distributed_c10d.BarrierOptions()).boxed()

    def source_rank(self) -> int | None:
        raise UsageError(f"only a receive has a source rank, not {self.name}")

    def _source_rank(self) -> int | None:
        return self.source_rank()

    def _get_op_type(self) -> int:
        kinds = torch._C._distributed_c10d.OpType
        name = _OP_TYPES.get(self.name, self.name.upper().replace("ALL_", "ALL"))
        return int(getattr(kinds, name, kinds.UNKNOWN))

    get_future_result = lacking("get_future_result; call get_future")
    _get_duration = lacking("timing its collectives")

    def _outcome(self) -> torch.futures.Future:
        future = torch.futures.Future()
        future.set_result(self.result())
        return future


@never_compiled
class _Holder(dist.ProcessGroup):  # type: ignore[misc]
    """C++ keeps only its own half of a handle, unless a group's method has returned it."""

    def __init__(self, work: Work) -> None:
        super().__init__(0, 1)
        self._work = work

    def barrier(self, opts: object) -> Work:
        return self._work


@functools.cache
def _scripts() -> Any:
    return torch._C.CompilationUnit(_WAIT_THEN_RETURN)


@never_compiled
class QueuedWork(Work):
    """Of a call that runs on its group's thread."""

    def __init__(
        self, name: str, results: Sequence[torch.Tensor], peers: Sequence[int], timeout: float | None = None
    ) -> None:
        super().__init__(name, results)
        self.peers = peers  # in the job, for the verdict on a timeout
        self.timeout = timeout  # the call's own, for a wait that has none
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

    def _outcome(self) -> torch.futures.Future:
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


def ended(ranks: Sequence[int]) -> str:
    """With the words that scripts look for in gloo's error."""
    return f"rank {ranks[0]} has ended without making the call (Connection closed by peer)"
