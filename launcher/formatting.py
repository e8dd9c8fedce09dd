"""Numbers, lists and durations as people read them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def some(names: Sequence[str], total: int | None = None, limit: int = 8) -> str:
    shown = names[:limit]
    rest = (len(names) if total is None else total) - len(shown)
    return ", ".join(shown) + (f" and {rest} more" if rest > 0 else "")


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


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{round(nbytes, 1):g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"
