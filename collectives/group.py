"""A formed group, as dlaunch's own code uses it, and how its ranks stay in step.

A call can end early on one rank in three ways:
- Before its first transfer, it is *refused*. The rank takes part as such, so all raise and go on together.
- With one of our own errors, all ranks raise it, or it comes after the last transfer.
- With anything else, such as a signal handler's exception, the group is *aborted*: every member raises,
  in its current wait and from then on.
"""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn, ParamSpec, Protocol, TypeVar

from dlaunch.collectives.arrays.buffer import HOST
from dlaunch.collectives.arrays.library import Array
from dlaunch.collectives.arrays.staging import ArraySpec, Output
from dlaunch.collectives.device_engines import DeviceEngines
from dlaunch.collectives.engines import checking
from dlaunch.collectives.engines.engine import Abort, Engine
from dlaunch.collectives.errors import ALREADY_IN_A_CALL, BootstrapTimeout, CommunicationError, UsageError
from dlaunch.collectives.progress import call_site, progress, threads_call
from dlaunch.collectives.topology import Topology
from dlaunch.store.errors import DlaunchError

if TYPE_CHECKING:
    from dlaunch.collectives.engines.mpi import MPIEngine

P = ParamSpec("P")
R = TypeVar("R")

# Peers queue these on their devices without a word to the host engine, so one that refuses may wait in vain.
_QUEUED_AT_ONCE = ("all_reduce", "reduce", "reduce_scatter", "GradientSync")
# How long such a rank waits before it aborts the group. So does one that was interrupted,
# or that refuses an asynchronous call, whose peers have gone on.
REFUSAL_SECONDS = 10.0
_OURS = (UsageError, CommunicationError, BootstrapTimeout)


class Phase(enum.Enum):
    """Of this rank's blocking collective."""

    IDLE = enum.auto()
    CHECKING = enum.auto()  # the peers have heard nothing of it yet
    TRANSFERRING = enum.auto()


class _Reentered(UsageError):
    """Harmless to the call that raises it. Out of a signal handler, it interrupts the one under way."""


def mark_in_step(error: BaseException) -> None:
    """Say of an error that is not ours that it leaves the ranks in step."""
    vars(error)["_dlaunch_in_step"] = True


def is_in_step(error: BaseException) -> bool:
    return isinstance(error, _OURS) or "_dlaunch_in_step" in vars(error)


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
        self.unusable: str | None = None  # why it is closed
        self.aborted: Abort | None = None
        self.phase = Phase.IDLE
        self._device_calls_before = 0  # as the current call began
        self._fast_path: Callable[[Array, Array, str], bool] = _no_fast_path
        if not self.checked:  # shared memory has a guard of its own against a second call
            self._fast_path = self.host.try_all_reduce if self.host.shares_memory else self._try_alone
        self.try_all_reduce: Callable[[Array, Array, str], bool] = self._fast_path

    def disable(self, reason: str) -> None:
        """Refuse all further calls, without touching the libraries."""
        self.unusable = reason
        self._fast_path = _no_fast_path
        self.try_all_reduce = _no_fast_path

    def check_open(self) -> None:
        if self.unusable:
            raise UsageError(self.unusable)

    def check_usable(self) -> None:
        self.check_open()
        if self.aborted:
            raise self.aborted.error()

    def abort(self, *, timed_out: bool = False) -> None:
        """Make every member raise, in its current wait and from then on."""
        if self.size > 1 and not self.unusable and not self.aborted:
            done = self.mpi.device_calls if self.mpi else 0
            own = Abort(self.rank, done if self.phase is Phase.IDLE else self._device_calls_before, timed_out)
            heard = self.host.aborted()
            self.aborted = heard if heard and heard.rank != self.rank else own
            self._fast_path = _no_fast_path
            self.try_all_reduce = _no_fast_path
            self.host.abort(self.aborted)

    def abort_unless_in_step(self, error: BaseException) -> None:
        """For whatever leaves a call. Each level of a call may pass the same error."""
        if self.unusable or self.aborted:
            return
        if not is_in_step(error) or self.host.aborted():
            self.abort()

    def run(self, name: str, action: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """A collective: as `run_beside`, and only one at a time."""
        if self.phase is not Phase.IDLE:
            raise _Reentered(ALREADY_IN_A_CALL)
        try:
            self._device_calls_before = self.mpi.device_calls if self.mpi else 0
            self.phase, self.try_all_reduce = Phase.TRANSFERRING, _no_fast_path
            return self.run_beside(name, action, *args, **kwargs)
        finally:
            self.phase, self.try_all_reduce = Phase.IDLE, self._fast_path

    def run_beside(self, name: str, action: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Count and name a call for the stall watch, and turn the library's errors into ours."""
        if self.unusable or self.aborted:
            self.check_usable()
        progress.entered += 1
        progress.current = name
        outer = threads_call.name  # a signal handler may make a call within another
        try:
            threads_call.name = name
            return action(*args, **kwargs)
        except BaseException as error:
            self.fail(name, error)
        finally:
            threads_call.name = outer
            progress.current = None

    def fail(self, name: str, error: BaseException) -> NoReturn:
        """For an error out of a transfer."""
        if isinstance(error, _Reentered):
            self.abort()
        self.abort_unless_in_step(error)
        if isinstance(error, self.host.errors):
            raise self.failure(name, error) from None
        raise error

    def _try_alone(self, x: Array, out: Array, op: str) -> bool:
        try:
            self._device_calls_before = self.mpi.device_calls if self.mpi else 0
            self.phase, self.try_all_reduce = Phase.TRANSFERRING, _no_fast_path
            return self.host.try_all_reduce(x, out, op)
        finally:
            self.phase, self.try_all_reduce = Phase.IDLE, self._fast_path

    def failure(self, name: str, error: BaseException) -> CommunicationError:
        return CommunicationError(
            f"{name} failed: a peer has died, or the ranks disagree on the call, its shape or its dtype. "
            f"{self.host.name} says: {error}"
        )

    def compare(self, name: str, call: str | Exception) -> None:
        """Raise on every rank unless all describe the same call, or refuse it for the same reason."""
        if self.size > 1:
            text = call if isinstance(call, str) else checking.refusal(name, call)
            self.run(name, checking.compare, self.host, text)

    def refuse(self, name: str, fault: BaseException) -> NoReturn:
        """In place of a collective: wait for the peers, make theirs raise too, and raise `fault`."""
        if self.checked and isinstance(fault, Exception):
            self.compare(name, fault)
            mark_in_step(fault)
        else:
            self.run(name, self.join_as_refused, name, fault)
        raise fault

    def join_as_refused(self, name: str, fault: BaseException, *, asynchronous: bool = False) -> None:
        """The same from within `run`. The caller raises `fault`."""
        if isinstance(fault, _Reentered):
            return
        self.phase = Phase.TRANSFERRING
        timer = threading.Timer(REFUSAL_SECONDS, self.abort)
        try:
            on_device = name in _QUEUED_AT_ONCE and self.devices and self.devices.device != HOST
            if on_device or asynchronous or not isinstance(fault, Exception):
                timer.start()
            with suppress(DlaunchError):  # the peers' errors say that; here the fault says more
                join = self.host.refuse_async if asynchronous else self.host.agree
                join(self._device_calls_before, checking.refusal(name, fault))
        finally:
            timer.cancel()
        mark_in_step(fault)

    def transfer(self) -> Engine:
        """The host engine, for a collective whose arguments are checked."""
        self.phase = Phase.TRANSFERRING
        return self.host

    def engine_for(self, spec: ArraySpec) -> Engine:
        """The same for any array. A collective asks once."""
        if self.phase is Phase.CHECKING:
            self.phase = Phase.TRANSFERRING
        if spec.device == HOST:
            return self.host
        engine = self._devices_for(spec).for_all()
        if self.mpi:
            self.mpi.device_calls += 1
        return engine

    def engine_to(self, peer: int, spec: ArraySpec) -> tuple[Engine, int]:
        """For a message: the engine, and the peer's rank in it."""
        return (self.host, peer) if spec.device == HOST else self._devices_for(spec).for_pair(peer)

    def localised(self, spec: ArraySpec) -> ArraySpec:
        try:
            return spec if spec.device == HOST else self._devices_for(spec).localised(spec)
        except UsageError:
            self.abort()  # the sender goes on to its device, where this rank cannot follow
            raise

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


class HasGroup(Protocol):
    _group: Group


def group_of(communicator: HasGroup) -> Group:
    """The way in for dlaunch's own code, which adds nothing to a communicator's public names."""
    return communicator._group


# The library still writes into these handles' memory, so they and their communicators must stay alive.
_unfinished: dict[Handle, HasGroup] = {}


class Handle:
    """An all-reduce under way. Leave its arrays alone until `wait` returns."""

    def __init__(self, communicator: HasGroup, wait: Callable[[], None], result: Output) -> None:
        self._wait, self._result = wait, result
        self._value: Array | None = None
        self._error: DlaunchError | None = None
        self.called_at = call_site()  # for a stall report
        _unfinished[self] = communicator

    def wait(self) -> Array:
        """Block until the result is there, and return it. It may be called again."""
        if communicator := _unfinished.get(self):
            communicator._group.run_beside("all_reduce", self._complete)
        if self._error:
            raise self._error
        if self._value is None:
            self._value = self._result.finish()
        return self._value

    def _complete(self) -> None:
        try:
            self._wait()
        except DlaunchError as error:
            self._error = error
            del _unfinished[self]
            raise
        del _unfinished[self]


def complete_handles(group: Group | None = None) -> None:
    """Finish the operations under way on one group, or on all. Their errors are left for `wait`."""
    for handle, owner in list(_unfinished.items()):
        if group in (None, owner._group) and not owner._group.unusable:
            with suppress(DlaunchError):
                handle.wait()
