"""The root of dlaunch's errors, and the store's, by what the caller does next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

Unavailability = Literal["refused", "unreachable", "unresolvable", "dropped", "gone"]


class DlaunchError(Exception):
    """Every error that dlaunch raises derives from this one."""


class StoreError(DlaunchError):
    """The request is wrong or past a limit; repeating it will not help."""


class StoreTimeout(StoreError, TimeoutError):
    """A wait reached its deadline. `missing` holds the keys, or a barrier's ranks."""

    def __init__(self, message: str, missing: Sequence[str] | Sequence[int] = ()) -> None:
        super().__init__(message)
        self.missing: list[Any] = list(missing)


class StoreDenied(StoreError):
    """The store and this client do not accept each other: token, password or protocol."""


class StoreUnavailable(StoreError):
    """The store cannot be reached. Unless `reason` is "gone", a later try may succeed."""

    def __init__(self, message: str, reason: Unavailability = "dropped") -> None:
        super().__init__(message)
        self.reason = reason
