"""Times the libraries' calls in which a rank waits, for other ranks or for data.

None of them has a hook, so they are wrapped, once a job has finished a step. What a library lacks in some
version is left out, and its time then counts as work on every rank alike.
"""

from __future__ import annotations

import functools
import re
import sys
from _thread import get_ident
from time import monotonic
from weakref import ref

from .. import members
from ..uncompiled import hide_from_compiler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .clocks import BackwardMark, Mark, StepClock

_PADDLE_CALLS = r"(all_?(gather|reduce|to_?all)|barrier|broadcast|gather|recv|reduce|scatter|send)\w*"
# The module, the path to the owner within it, and a pattern of the callables' names
_LOADS = (
    ("torch.utils.data.dataloader", "_BaseDataLoaderIter", "__next__"),
    ("paddle.io.dataloader.dataloader_iter", "_DataLoaderIterSingleProcess", "__next__"),
    ("paddle.io.dataloader.dataloader_iter", "_DataLoaderIterMultiProcess", "__next__"),
)
_WAITS = (
    ("torch.distributed", "Work", "wait"),  # every blocking collective ends in it
    ("torch.distributed", "", "_broadcast_coalesced"),  # of DDP's buffers
    ("torch.distributed", "ProcessGroup", "monitored_barrier"),
    ("torch.distributed._functional_collectives", "AsyncCollectiveTensor", "(trigger_)?wait"),  # DTensor's
    ("torch._C", "Future", "wait"),
    ("dlaunch.torch.work", "QueuedWork", "wait"),
    ("paddle.base.core", "ProcessGroup", _PADDLE_CALLS),
    ("paddle.base.core", "task", "wait"),
)
_MPI_OWNERS = ("Comm", "Intracomm", "Intercomm", "Topocomm", "Request", "Win")
_DDP_FORWARD_END = ("torch.distributed", "Reducer", "prepare_for_backward")
_TORCH_BACKWARD = ("torch.autograd", "", "_engine_run_backward")
_PADDLE_BACKWARD = ("paddle.base.core", "eager", "run_backward")


class TimedCalls:
    def __init__(self, clock: StepClock) -> None:
        self._clock = clock
        self._wrapped: set[tuple[str, str, str]] = set()
        self._reducers: dict[
            ref[Any], float
        ] = {}  # of the DDP models in this step, and when their forward ended
        self._is_active = False
        self._progress: Any = None
        self._progress_types: tuple[Any, ...] = ()  # the plain and the timed

    def install(self, *, waits: bool) -> None:
        clock = self._clock
        for target in _LOADS:
            self._wrap(target, clock.begin, clock.end_load)
        if not waits:
            return
        for target in _WAITS:
            self._wrap(target, clock.begin, clock.end_wait)
        self._wrap(_DDP_FORWARD_END, None, None)
        self._wrap(_TORCH_BACKWARD, self._begin_backward, self._end_backward)
        if getattr(sys.modules.get("paddle.distributed"), "is_initialized", bool)():
            self._wrap(_PADDLE_BACKWARD, clock.begin_backward, clock.end_backward)
        module = sys.modules.get("dlaunch.collectives.progress")
        if self._progress is None and (progress := getattr(module, "progress", None)):
            self._progress_types = type(progress), _timed_progress(type(progress), clock)
            self._progress = progress
            self.set_active(self._is_active)
        if "mpi4py.MPI" in sys.modules and not (
            self._progress and self._progress.entered
        ):  # not beneath ours
            from ..probe.waits import MPI_CALLS

            for owner in _MPI_OWNERS:
                self._wrap(("mpi4py.MPI", owner, f"(?i){MPI_CALLS.pattern}"), clock.begin, clock.end_wait)

    def set_active(self, is_active: bool) -> None:
        """Our own collectives take microseconds, so in a step that is not timed they pay nothing at all."""
        self._reducers.clear()
        self._is_active = is_active
        if self._progress:
            # Where collectives count the steps, this is called from within one, which must be timed too.
            is_watched = isinstance(self._progress_types[0].current, property)
            self._progress.__class__ = self._progress_types[is_active or is_watched]

    def _wrap(self, target: tuple[str, str, str], begin: Any, end: Any) -> None:
        module, path, names = target
        if target in self._wrapped or module not in sys.modules:
            return
        self._wrapped.add(target)
        owner = vars(sys.modules[module]).get(path) if path else sys.modules[module]
        for name in list(filter(re.compile(names).fullmatch, getattr(owner, "__dict__", ()))):
            function = getattr(owner, name)
            wrapper = _timed(function, self._clock, begin, end) if begin else self._noting_reducer(function)
            vars(wrapper)["_torchdynamo_disable"] = True  # like what it wraps, it is no part of a graph
            hide_from_compiler(wrapper, with_callees=False)
            for ours in filter(None, (begin, end)):
                hide_from_compiler(ours, with_callees=True)
            is_bound = getattr(function, "__self__", None) is owner and path
            members.replace(owner, name, staticmethod(wrapper) if is_bound else wrapper)

    # DDP waits at the end of backward. Its reducer knows how long after forward each gradient was ready.

    def _noting_reducer(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(prepare)
        def prepare_for_backward(reducer: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_active:
                self._reducers[ref(reducer)] = monotonic()
            return prepare(reducer, *args, **kwargs)

        return prepare_for_backward

    def _begin_backward(self) -> BackwardMark | None:
        return self._clock.begin_backward() if self._reducers else None

    def _end_backward(self, mark: BackwardMark) -> None:
        """A model that had no part in it still has the times of an earlier one, which fall outside it."""
        now = monotonic()
        ready = [
            prepared_at + max(getattr(reducer(), "get_backward_stats", tuple)(), default=0) / 1e9
            for reducer, prepared_at in self._reducers.items()
        ]
        if computed_at := max((at for at in ready if mark[0] < at <= now), default=None):
            self._clock.end_backward(mark, computed_at)


def _timed(
    function: Callable[..., Any], clock: StepClock, begin: Callable[[], Any], end: Callable[[Any], None]
) -> Callable[..., Any]:
    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        mark = clock.thread and begin()  # most steps are not timed
        try:
            return function(*args, **kwargs)
        except BaseException as error:  # its traceback shows no frame of ours
            error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
            raise
        finally:
            if mark:
                end(mark)

    return timed


def _timed_progress(plain: Any, clock: StepClock) -> type:
    """Each of our collectives sets `progress.current` as it begins, and clears it as it ends."""
    slot = plain.current
    marks: dict[int, Mark] = {}  # by thread

    def set_current(progress: object, name: str | None) -> None:
        slot.__set__(progress, name)
        if name is not None and (mark := clock.begin()):
            marks[get_ident()] = mark
        elif name is None and (mark := marks.pop(get_ident(), None)):
            clock.end_wait(mark)

    hide_from_compiler(set_current, with_callees=True)
    return type(plain.__name__, (plain,), {"__slots__": (), "current": property(slot.__get__, set_current)})
