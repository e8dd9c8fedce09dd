"""A benchmark's results beside their targets, and the ratios that go on the chart."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from measure import Sample, table

_HEADLINE = re.compile(r"^<!-- headline: (.+) \| (.+) \| ([\d.]+) -->$", re.MULTILINE)


class Headline(NamedTuple):
    case: str
    peer: str
    ratio: float  # how many times as fast as the peer


class Row(NamedTuple):
    case: str
    ours: str
    peer: str
    result: str
    target: str
    met: bool


def faster(case: str, ours: Sample, peer_name: str, peer: Sample, target: float) -> Row:
    ratio = peer.median / ours.median
    theirs = f"{peer_name}: {peer.milliseconds()}"
    return Row(
        case, ours.milliseconds(), theirs, f"{ratio:.2f}x as fast", f"at least {target}x", ratio >= target
    )


def report(rows: Sequence[Row]) -> int:
    """Print the table, and return the exit status: 1 if a target was missed."""
    cells = [[*row[:-1], "" if not row.target else "yes" if row.met else "NO"] for row in rows]
    print(table(["Case", "dlaunch", "Beside", "Ratio", "Target", "Met"], cells))
    return 0 if all(row.met for row in rows) else 1


def headline(case: str, peer: str, ratio: float) -> None:
    """As a comment, which travels with the table into the docs."""
    print(f"<!-- headline: {case} | {peer} | {ratio:.2f} -->")


def headlines(text: str) -> list[Headline]:
    return [Headline(case, peer, float(ratio)) for case, peer, ratio in _HEADLINE.findall(text)]
