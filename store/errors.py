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


class WritesLost(StoreUnavailable):
    """Another server has taken over, without changes that this client has made or seen."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "gone")


class ProtocolError(Exception):
    """The peer sent something that the protocol does not allow."""


# Refusals that every backend words alike.


def not_a_counter(key: bytes, value: bytes) -> StoreError:
    return StoreError(f"cannot add to {_quoted(key)}: it holds {value[:24]!r}, which is not an integer")


def overflow(key: bytes) -> StoreError:
    return StoreError(f"cannot add to {_quoted(key)}: the sum does not fit in 64 bits")


def too_long(key: bytes) -> StoreError:
    return StoreError(f"cannot append to {_quoted(key)}: its value would pass the limit of 64 MiB")


def other_size(barrier: bytes, rank: int, size: int, agreed: int) -> StoreError:
    return StoreError(f"barrier {_quoted(barrier)}: rank {rank} gives the size {size}, others {agreed}")


def rank_twice(barrier: bytes, rank: int) -> StoreError:
    return StoreError(f"barrier {_quoted(barrier)}: two callers claim to be rank {rank}")


def foreign_cursor(cursor: str) -> StoreError:
    return StoreError(f"{cursor!r} is not a cursor that this store gave out")


def _quoted(key: bytes) -> str:
    return repr(key.decode(errors="replace"))
