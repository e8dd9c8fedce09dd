"""What surrounds a communicator's public calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Concatenate, ParamSpec, TypeVar, cast

from dlaunch.collectives.engines import checking
from dlaunch.collectives.group import HasGroup, Phase, mark_in_step

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound=HasGroup)


def collective(method: Callable[Concatenate[C, P], R]) -> Callable[Concatenate[C, P], R]:
    """A call that every rank makes. An error before its first transfer is a refusal, which all raise."""
    name = method.__name__.lstrip("_")

    def attempt(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        group = self._group
        if group.checked:
            checking.compare(group.host, checking.describe(group.host, name, method, (self, *args), kwargs))
        try:
            group.phase = Phase.CHECKING
            return method(self, *args, **kwargs)
        except Exception as fault:
            if group.phase is Phase.CHECKING:
                group.join_as_refused(name, fault, asynchronous=bool(kwargs.get("async_op")))
            raise

    @functools.wraps(method)
    def run(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return self._group.run(name, attempt, self, *args, **kwargs)
        except BaseException as error:
            self._group.abort_unless_in_step(error)
            raise

    return cast("Callable[Concatenate[C, P], R]", run)


def point_to_point(method: Callable[Concatenate[C, P], R]) -> Callable[Concatenate[C, P], R]:
    """A call between two ranks, of which the others know nothing."""

    def attempt(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return method(self, *args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and not error.__traceback__.tb_next:  # the arguments do not bind
                mark_in_step(error)
            raise

    @functools.wraps(method)
    def run(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return self._group.run_beside(method.__name__, attempt, self, *args, **kwargs)
        except BaseException as error:
            self._group.abort_unless_in_step(error)
            raise

    return cast("Callable[Concatenate[C, P], R]", run)


@contextmanager
def harmless() -> Iterator[None]:
    """For a part of a call that any error may end, and leave the ranks in step."""
    try:
        yield
    except BaseException as error:
        mark_in_step(error)
        raise
