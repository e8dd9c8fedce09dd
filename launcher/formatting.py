"""Numbers, lists and durations as people read them."""

from __future__ import annotations

from collections.abc import Iterable

from dlaunch.store.formatting import size as size
from dlaunch.store.formatting import some as some


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def ranges(numbers: Iterable[int], limit: int = 12) -> str:
    """0, 1, 2, 5 as "0-2, 5"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:limit]]
    return some(words, len(words) + sum(last - first + 1 for first, last in runs[limit:]), limit)


def ranks(numbers: Iterable[int]) -> str:
    unique = set(numbers)
    return f"{'rank' if len(unique) == 1 else 'ranks'} {ranges(unique)}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{round(seconds, 1):g}s"
    return f"{seconds / 60:.0f}m" if seconds < 7200 else f"{seconds / 3600:.1f}h"
