"""Checks of the arguments that are not arrays."""

from __future__ import annotations

import operator
from typing import Any

from dlaunch.collectives.errors import UsageError


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be an integer, not {value!r}") from None


def member(value: Any, name: str, size: int) -> int:
    rank = integer(value, name)
    if not 0 <= rank < size:
        raise UsageError(f"{name} must be a rank of this communicator, 0 to {size - 1}, not {rank}")
    return rank


def seconds(value: Any, name: str) -> float:
    if not isinstance(value, int | float) or not 0 <= value < float("inf"):
        raise UsageError(f"{name} must be a finite number of seconds, 0 or more, not {value!r}")
    return float(value)
