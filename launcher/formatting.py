"""Numbers, lists, durations and foreign text as people read them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from dlaunch.store.formatting import size as size
from dlaunch.store.formatting import some as some

# C0 but the tab, C1, Unicode's line separators and direction marks, and bytes that were not text.
CONTROLS = re.compile(
    "[\x00-\x08\x0a-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """On one line, with control characters written as Python writes them."""
    return CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def own_lines(text: str) -> list[str]:
    """A message of dlaunch's, whatever it quotes. Only its first line begins at the margin."""
    head, *rest = map(printable, text.split("\n"))
    return [f"dlaunch: {head}", *(line if line[:2] in ("", "  ") else f"  {line}" for line in rest)]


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
