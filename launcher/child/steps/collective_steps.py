"""Shows a rank's collectives to rhythm.py, until an optimizer or a State counts, or they come too fast.

Each hook returns before the collective begins, so stacks and tracebacks hold no frame of it.
"""

from __future__ import annotations

import functools
import sys
from _thread import get_ident
from collections import deque
from time import monotonic

from .. import files, members
from ..after_import import after_import
from ..uncompiled import hide_from_compiler
from .rhythm import Rhythm
from .step_counter import counter
from .step_page import DUE_SINCE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

_SOURCE = "collectives"
_FREE_CALLS, _LEAST_INTERVAL = 2000, 0.0004  # on average; watching a call takes some microseconds
_LIBRARIES = (
    files.OUR_PACKAGE,
    "dlaunch.",
    "torch.distributed.distributed_c10d",
    "torch.distributed.c10d_logger",
)
_CALLERS = 6  # that tell one place from another
_ARRAYS = ("ndarray", "Tensor", "Parameter")
_TORCH_OPTIONS = ("Allreduce", "Reduce", "ReduceScatter", "Allgather", "Broadcast", "AllToAll", "Barrier")
_MPI_CALLS = (
    *("Allreduce", "Iallreduce", "Reduce", "Reduce_scatter", "Reduce_scatter_block", "Barrier", "Bcast"),
    *("Allgather", "Allgatherv", "Gather", "Gatherv", "Scatter", "Scatterv", "Alltoall", "Alltoallv"),
    *("allreduce", "reduce", "barrier", "bcast", "allgather", "gather", "scatter", "alltoall"),
)

_returned_at = deque([0.0], maxlen=1)


class _UnderWay:
    """It goes when the call returns. No Python runs for that, where a signal's exception would be lost."""

    __del__ = staticmethod(map(_returned_at.append, iter(monotonic, None)).__next__)


class _Calls:
    def __init__(self) -> None:
        self._rhythm, self.thread = Rhythm(), 0  # only the main thread's calls count
        self._calls, self._began = 0, 0.0
        self.is_on = True
        self.undo: list[Callable[[], None]] = []  # the hooks

    def from_library(self, frame: FrameType) -> None:
        """One call of the script's counts once, however many the library makes for it."""
        if not _is_library(frame):
            self.from_script(frame)
        elif self._is_wanted():
            while frame.f_back and _is_library(frame.f_back):
                frame = frame.f_back
            if "_under_way" not in (local := frame.f_locals):
                self._note(frame.f_back, _shape(frame.f_code.co_name, local))
                local["_under_way"] = _UnderWay()

    def from_script(self, frame: FrameType) -> None:
        if self._is_wanted():
            self._note(frame, None)

    def _is_wanted(self) -> bool:
        if not self.is_on or get_ident() != self.thread:
            return False
        now = monotonic()
        self._calls, self._began = self._calls + 1, self._began or now
        is_too_fast = (self._calls - _FREE_CALLS) * _LEAST_INTERVAL > now - self._began
        if is_too_fast or self._rhythm.is_bare_loop or not counter.admits(_SOURCE):
            self._stop()
        return self.is_on

    def _note(self, frame: FrameType | None, shape: object) -> None:
        now, rhythm = monotonic(), self._rhythm
        where: list[tuple[str, int]] = []
        while frame and len(where) < _CALLERS:
            if not frame.f_code.co_filename.startswith(files.OUR_FOLDER):  # the timer's wrappers come and go
                where.append((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        rhythm.call(tuple(where), shape, now - _returned_at[0], now)
        _returned_at.append(now)
        if rhythm.steps < counter.step or (rhythm.steps and not counter.source):
            counter.begin(_SOURCE)
        if rhythm.steps > counter.step:
            counter.finished(_SOURCE, rhythm.steps - counter.step, rhythm.first_at)
        elif rhythm.steps:  # the script may have gone on to another loop, whose steps are not yet known
            counter.page[DUE_SINCE] = now

    def _stop(self) -> None:
        self.is_on = False
        while self.undo:
            self.undo.pop()()
        if counter.source == _SOURCE:  # a count that stood still would be wrong, and would look like a hang
            counter.begin(_SOURCE)


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_LIBRARIES)


def _shape(function: str, local: dict[str, Any]) -> object:
    """Of a reduction's array. Other calls' may well change from step to step."""
    if "func" in local:  # torch's logging wrapper
        function = getattr(local["func"], "__name__", "")
    given = local.get("args")
    array: Any = given[0] if type(given) is tuple and given else local.get("x")
    return tuple(array.shape) if "reduce" in function and type(array).__name__ in _ARRAYS else None


_calls = _Calls()


def count_on_import() -> None:
    _calls.thread = get_ident()
    after_import("dlaunch.collectives.progress", _hook_ours)
    after_import("torch.distributed", _hook_torch)
    after_import("mpi4py.MPI", _hook_mpi4py)


def _hook_ours() -> None:
    """Each call sets `progress.current`. Once the property has gone, that costs no more than before."""
    progress = sys.modules["dlaunch.collectives.progress"].progress
    plain = type(progress)
    slot = plain.current

    def set_current(progress: object, name: str | None) -> None:
        if name is not None and _calls.is_on and "send" not in name and "recv" not in name:
            _calls.from_library(sys._getframe(1))
        slot.__set__(progress, name)

    if _calls.is_on:
        members = {"__slots__": (), "current": property(slot.__get__, set_current)}
        progress.__class__ = watched = type(plain.__name__, (plain,), members)
        _calls.undo.append(lambda: delattr(watched, "current"))
        after_import("torch.distributed", lambda: hide_from_compiler(set_current))


def _hook_torch() -> None:
    """The collectives themselves must stay as they are for `torch.compile`. Each makes its options first."""
    native = sys.modules.get("torch._C._distributed_c10d")
    for name in _TORCH_OPTIONS:
        _before(getattr(native, f"{name}Options", None), "__init__", _calls.from_library)
    # DDP reduces in native code, once after each of these.
    _before(getattr(native, "Reducer", None), "prepare_for_forward", _calls.from_script)


def _before(owner: Any, name: str, note: Callable[[FrameType], None]) -> None:
    if not _calls.is_on or (stored := getattr(owner, "__dict__", {}).get(name)) is None:
        return
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def noted(*args: Any, **kwargs: Any) -> Any:
        note(sys._getframe(1))
        return plain(*args, **kwargs)

    vars(noted)["_torchdynamo_disable"] = True  # like what it wraps, it is no part of a graph
    hide_from_compiler(noted)
    setattr(owner, name, noted)
    _calls.undo.append(lambda: setattr(owner, name, stored) if vars(owner)[name] is noted else None)


class NotedMethod(members.Outermost):
    """Stands for a method of mpi4py's. Python looks `__call__` up just before a call, which tells of it."""

    def __get__(self, comm: object, owner: type | None = None) -> Any:
        method = self.__wrapped__.__get__(comm, owner)
        is_ours = str(sys._getframe(1).f_globals.get("__name__")).startswith("dlaunch.")
        return method if comm is None or is_ours else NotedMethod(method)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()

    @property
    def __call__(self) -> Any:
        _calls.from_script(sys._getframe(1))
        self._under_way = _UnderWay()
        return self.__wrapped__


def _hook_mpi4py() -> None:
    kind = getattr(sys.modules["mpi4py.MPI"], "Comm", object)
    noted = {
        name: NotedMethod(vars(kind)[name]) for name in _MPI_CALLS if name in vars(kind) and _calls.is_on
    }

    def undo() -> None:
        for name, method in noted.items():
            members.replace(kind, name, method.__wrapped__)

    for name, method in noted.items():
        members.replace(kind, name, method)
    _calls.undo.append(undo)
    after_import("torch.distributed", lambda: hide_from_compiler(_Calls.from_script))
