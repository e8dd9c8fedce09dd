"""A formed group, as dlaunch's own code uses it, and what surrounds each of its calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Protocol, TypeVar, cast

from dlaunch.collectives.arrays.buffer import HOST
from dlaunch.collectives.arrays.library import Array
from dlaunch.collectives.arrays.staging import ArraySpec, Output
from dlaunch.collectives.device_engines import DeviceEngines
from dlaunch.collectives.engines import checking
from dlaunch.collectives.engines.engine import Engine
from dlaunch.collectives.errors import CommunicationError, UsageError
from dlaunch.collectives.progress import progress
from dlaunch.collectives.topology import Topology

if TYPE_CHECKING:
    from dlaunch.collectives.engines.mpi import MPIEngine

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(eq=False)
class Group:
    """Made by `form_group`. One that wraps a communicator of mpi4py's has only `host`."""

    host: Engine  # for host memory
    mpi: MPIEngine | None = None  # the host engine, or the one that it holds; None in a group of one
    devices: DeviceEngines | None = None
    ranks: tuple[int, ...] = ()  # in the job
    topology: Topology | None = None
    name: str = ""
    job_rank: int = 0
    checked: bool = False  # the ranks compare their calls

    def __post_init__(self) -> None:
        self.rank, self.size = self.host.rank, self.host.size
        self.unusable: str | None = None  # the reason
        self.try_all_reduce = _no_fast_path if self.checked else self.host.try_all_reduce

    def disable(self, reason: str) -> None:
        """Refuse all further calls, without touching the libraries."""
        self.unusable, self.try_all_reduce = reason, _no_fast_path

    def check_usable(self) -> None:
        if self.unusable:
            raise UsageError(self.unusable)

    def run(self, name: str, action: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Count and name a call for the stall watch, and turn the library's errors into ours."""
        self.check_usable()
        progress.entered += 1
        progress.current = name
        try:
            return action(*args, **kwargs)
        except self.host.errors as error:
            raise self.failure(name, error) from None
        finally:
            progress.current = None

    def failure(self, name: str, error: Exception) -> CommunicationError:
        return CommunicationError(
            f"{name} failed: a peer has died, or the ranks disagree on the call, its shape or its dtype. "
            f"{self.host.name} says: {error}"
        )

    def compare(self, name: str, call: str | UsageError) -> None:
        """Raise on every rank unless all describe the same call, or refuse it for the same reason."""
        if self.size > 1:
            text = call if isinstance(call, str) else checking.refusal(name, call)
            self.run(name, checking.compare, self.host, text, self.job_rank)

    def engine_for(self, spec: ArraySpec) -> Engine:
        return self.host if spec.device == HOST else self._devices_for(spec).for_all()

    def engine_to(self, peer: int, spec: ArraySpec) -> tuple[Engine, int]:
        """For a message: the engine, and the peer's rank in it."""
        return (self.host, peer) if spec.device == HOST else self._devices_for(spec).for_pair(peer)

    def localised(self, spec: ArraySpec) -> ArraySpec:
        return spec if spec.device == HOST else self._devices_for(spec).localised(spec)

    def check_device(self, spec: ArraySpec) -> None:
        if spec.device != HOST:
            self._devices_for(spec).check(spec)

    def _devices_for(self, spec: ArraySpec) -> DeviceEngines:
        if self.devices is None:
            raise UsageError(
                f"this array is on {spec.device}, and mpi4py's communicator works on host memory only; "
                "wrap dlaunch.init() instead"
            )
        return self.devices


def _no_fast_path(x: Array, out: Array, op: str) -> bool:
    return False


class _HasGroup(Protocol):
    _group: Group


C = TypeVar("C", bound=_HasGroup)


def group_of(communicator: _HasGroup) -> Group:
    """The way in for dlaunch's own code, which adds nothing to a communicator's public names."""
    return communicator._group


def collective(method: Callable[Concatenate[C, P], R]) -> Callable[Concatenate[C, P], R]:
    """A call that every rank makes."""
    name = method.__name__.lstrip("_")

    def compared(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        host = self._group.host
        text = checking.describe(host, name, method, (self, *args), kwargs)
        checking.compare(host, text, self._group.job_rank)
        return method(self, *args, **kwargs)

    @functools.wraps(method)
    def run(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._group.run(name, compared if self._group.checked else method, self, *args, **kwargs)

    return cast("Callable[Concatenate[C, P], R]", run)


def point_to_point(method: Callable[Concatenate[C, P], R]) -> Callable[Concatenate[C, P], R]:
    """A call between two ranks, of which the others know nothing."""

    @functools.wraps(method)
    def run(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._group.run(method.__name__, method, self, *args, **kwargs)

    return cast("Callable[Concatenate[C, P], R]", run)


# The library still writes into these handles' memory, so they and their communicators must stay alive.
_unfinished: dict[Handle, _HasGroup] = {}


class Handle:
    """An all-reduce under way. Leave its arrays alone until `wait` returns."""

    def __init__(self, communicator: _HasGroup, wait: Callable[[], None], result: Output) -> None:
        self._wait, self._result = wait, result
        self._value: Array | None = None
        _unfinished[self] = communicator

    def wait(self) -> Array:
        """Block until the result is there, and return it. It may be called again."""
        if self in _unfinished:
            self._complete()
        if self._value is None:
            self._value = self._result.finish()
        return self._value

    def _complete(self) -> None:
        _unfinished[self]._group.run("all_reduce", self._wait)
        del _unfinished[self]


def complete_handles(group: Group | None = None) -> None:
    """Finish the operations under way on one group, or on all."""
    for handle, owner in list(_unfinished.items()):
        if group in (None, owner._group) and not owner._group.unusable:
            handle._complete()
            if not handle._result.fault:
                handle.wait()
