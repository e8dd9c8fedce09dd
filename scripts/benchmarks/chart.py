"""The one chart: how many times as fast dlaunch is as each peer."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from results import Headline

_FASTER, _SLOWER = "#2a6fb0", "#c2452d"
_TICKS = (0.25, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)


def draw(ratios: Sequence[Headline], path: Path) -> None:
    figure = Figure(figsize=(9, 0.9 + 0.32 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    values = [item.ratio for item in ratios]
    bars = axes.barh(
        [f"{item.case}, beside {item.peer}".replace("`", "") for item in ratios],
        [value - 1 for value in values],
        left=1,  # a bar grows from the peer's speed
        color=[_FASTER if value >= 1 else _SLOWER for value in values],
    )
    axes.bar_label(bars, [f"{value:.1f}x" for value in values], padding=3)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(min([1.0, *(value / 2 for value in values if value < 1)]), max([1.0, *values]) * 2.2)
    axes.set_xlabel("times as fast as the peer")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    # The same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dlaunch"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
