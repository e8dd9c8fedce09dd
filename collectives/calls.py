"""What surrounds every collective: the checks that it may run, progress, and the library's errors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar, cast

from dlaunch.collectives import checking
from dlaunch.collectives.arrays.library import Array
from dlaunch.collectives.arrays.staging import Result
from dlaunch.collectives.engines.engine import Engine
from dlaunch.collectives.errors import CommunicationError, UsageError
from dlaunch.collectives.progress import progress

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound="Channel")


class Channel:
    """A group's engine, and whether it may still be used.

    `checked_as` is the process's rank in the job if the ranks compare their calls, else None.
    """

    def __init__(self, host: Engine, checked_as: int | None = None) -> None:
        self._host = host
        self._checked_as = checked_as if host.size > 1 else None
        self._unusable: str | None = None  # the reason

    def _check_usable(self) -> None:
        if self._unusable:
            raise UsageError(self._unusable)

    def _failure(self, name: str, error: Exception) -> CommunicationError:
        return CommunicationError(
            f"{name} failed: a peer has died, or the ranks disagree on the call, its shape or its dtype. "
            f"{self._host.name} says: {error}"
        )

    def _run(self, name: str, action: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        self._check_usable()
        progress.entered += 1
        progress.current = name
        try:
            return action(*args, **kwargs)
        except self._host.errors as error:
            raise self._failure(name, error) from None
        finally:
            progress.current = None

    def _tell_refusal(self, name: str, fault: UsageError) -> None:
        """Take part in the comparison for a collective that a wrapper refuses to make."""
        if self._checked_as is not None:
            self._run(name, checking.compare, self._host, checking.refusal(name, fault), self._checked_as)


def collective(method: Callable[Concatenate[C, P], R]) -> Callable[Concatenate[C, P], R]:
    """A call that every rank makes."""
    name = method.__name__.lstrip("_")

    def compared(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        assert self._checked_as is not None
        words = checking.describe(self._host, name, method, (self, *args), kwargs)
        checking.compare(self._host, words, self._checked_as)
        return method(self, *args, **kwargs)

    @functools.wraps(method)
    def run(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._run(name, method if self._checked_as is None else compared, self, *args, **kwargs)

    return cast("Callable[Concatenate[C, P], R]", run)


def point_to_point(method: Callable[Concatenate[C, P], R]) -> Callable[Concatenate[C, P], R]:
    """A call between two ranks, of which the others know nothing."""

    @functools.wraps(method)
    def run(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._run(method.__name__, method, self, *args, **kwargs)

    return cast("Callable[Concatenate[C, P], R]", run)


# The library still writes into these handles' memory, so they must outlive the caller's reference.
_unfinished: dict[Handle, Channel] = {}


class Handle:
    """An all-reduce under way. Leave its arrays alone until `wait` returns."""

    def __init__(self, channel: Channel, wait: Callable[[], None], result: Result) -> None:
        self._wait, self._result = wait, result
        self._value: Array | None = None
        _unfinished[self] = channel

    def wait(self) -> Array:
        """Block until the result is there, and return it. It may be called again."""
        if self in _unfinished:
            self._complete()
        if self._value is None:
            self._value = self._result.finish()
        return self._value

    def _complete(self) -> None:
        _unfinished[self]._run("all_reduce", self._wait)
        del _unfinished[self]


def complete_handles(channel: Channel | None = None) -> None:
    """Finish the operations under way on one channel, or on all."""
    for handle, owner in list(_unfinished.items()):
        if channel in (None, owner) and not owner._unusable:
            handle._complete()
            if not handle._result.fault:
                handle.wait()
