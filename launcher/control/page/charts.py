"""A job's charts, as SVG. Positions across are percentages, so a chart fits any width while its text keeps
its size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator

from dlaunch.launcher import formatting
from dlaunch.launcher.control.page import document
from dlaunch.launcher.control.page.document import escaped
from dlaunch.launcher.control.page.timeline import Timeline
from dlaunch.launcher.control.summary import step_time
from dlaunch.launcher.rank_names import RankNames

_PLOT_HEIGHT, _AXIS_HEIGHT, _LABEL_HEIGHT = 180, 24, 14
_MOST_ROWS, _COLUMNS, _MAP_HEIGHT, _TALLEST_ROW = 64, 60, 448, 28
_SHADES, _SHADE_WIDTHS = 5, (0.05, 0.1, 0.2)
_OFF_THE_SCALE = 4  # times a usual step, so that one long pause does not flatten the rest
_MOST_TICKS = 4
_TIME_UNITS = ((86400, "d"), (3600, "h"), (60, "m"), (1, "s"))
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


def step_times(timeline: Timeline) -> str:
    """Empty if no step is known."""
    stepping = [interval for interval in timeline.pace if interval.steps > 0]
    if not stepping or timeline.seconds <= 0:
        return ""
    times = [interval.seconds / interval.steps for interval in stepping]
    longest = min(max(times), _OFF_THE_SCALE * _upper(times))
    tick = _round_up(max(longest, 1e-6) / _MOST_TICKS)
    ticks = int(longest / tick) + 1
    across, up = 100 / timeline.seconds, _PLOT_HEIGHT / (ticks * tick)
    labels, parts = [], []
    for number in range(ticks + 1):
        y = _PLOT_HEIGHT - number * tick * up
        labels.append(_label(y, step_time(number * tick) if number else "0"))
        parts.append(f'<line class="grid" x2="100%" y1="{y:.1f}" y2="{y:.1f}"/>')
    paths, tips = [], []
    for _, run in itertools.groupby(timeline.pace, key=lambda each: (each.attempt, each.steps > 0)):
        points = []
        for each in (interval for interval in run if interval.steps > 0):
            x, width, seconds = each.began * across, each.seconds * across, each.seconds / each.steps
            y = max(_PLOT_HEIGHT - seconds * up, -_PLOT_HEIGHT)
            points += [f"{x:.2f},{y:.1f}", f"{x + width:.2f},{y:.1f}"]
            tip = f"at {formatting.duration(each.began)}: {formatting.count(each.steps, 'step')}"
            tips.append(_box("tip", x, width, 0, _PLOT_HEIGHT, f"{tip} of {step_time(seconds)}"))
        if points:
            left, right = (f"{point.partition(',')[0]},{_PLOT_HEIGHT}" for point in (points[0], points[-1]))
            paths.append(f'<polygon points="{left} {" ".join(points)} {right}"/>')
            paths.append(f'<polyline points="{" ".join(points)}"/>')
    frame = f'viewBox="0 0 100 {_PLOT_HEIGHT}" height="{_PLOT_HEIGHT}" preserveAspectRatio="none"'
    parts += [f"<svg {frame}>{''.join(paths)}</svg>", *tips]
    return _chart("Step time over time", timeline, _PLOT_HEIGHT, labels, parts)


def heat_map(timeline: Timeline, slow: Collection[int], names: RankNames) -> str:
    """Empty if no rank's waiting is known. Of a row's several ranks it shows the one that waits least, since
    a mean would hide a slow one."""
    waiting = timeline.waiting(_COLUMNS)
    if not waiting:
        return ""
    share = math.ceil(len(ranks := sorted(waiting)) / _MOST_ROWS)
    rows = [ranks[first : first + share] for first in range(0, len(ranks), share)]
    height = min(_TALLEST_ROW, _MAP_HEIGHT // len(rows))
    gap = int(height >= _LABEL_HEIGHT)
    upper = _upper([part for row in waiting.values() for part in row.values()])
    band = next((width for width in _SHADE_WIDTHS if upper < _SHADES * width), _SHADE_WIDTHS[-1])
    parts = [f'<rect class="unknown" width="100%" height="{height * len(rows)}"/>']
    for place, row in enumerate(rows):
        for column in range(_COLUMNS):
            if known := [(waiting[rank][column], rank) for rank in row if column in waiting[rank]]:
                least, rank = min(known)
                at = formatting.duration(column * timeline.seconds / _COLUMNS)
                shade = f"cell shade{min(int(least / band), _SHADES - 1)}"
                x, tip = (
                    100 * column / _COLUMNS,
                    f"{escaped(names.describe(rank))} at {at}: waits {least:.0%}",
                )
                parts.append(_box(shade, x, 100 / _COLUMNS, place * height, height - gap, tip))
    chart = _chart(
        "Heat map of ranks", timeline, height * len(rows), _row_labels(rows, height, slow, names), parts
    )
    bounds = [f"{shade * band:.0%}" for shade in range(1, _SHADES)]
    words = [f"under {bounds[0]}", *(f"to {bound}" for bound in bounds[1:]), "more"]
    keys = [f'<i class="shade{shade}"></i> {word}' for shade, word in enumerate(words)]
    keys += [f"A row shows the least of {share} ranks."] if share > 1 else []
    return chart + document.legend(keys)


def _row_labels(rows: list[list[int]], height: int, slow: Collection[int], names: RankNames) -> Iterator[str]:
    """As many as have room, slow ranks' first."""
    apart = math.ceil(_LABEL_HEIGHT / height)
    wanted = [(place, rank, "warn") for place, row in enumerate(rows) for rank in row if rank in slow]
    wanted += [(place, rows[place][0], "") for place in range(0, len(rows), 1 if apart == 1 else 4)]
    taken: list[int] = []
    for place, rank, tone in wanted:
        if all(abs(place - other) >= apart for other in taken):
            taken.append(place)
            yield _label(
                (place + 0.5) * height,
                escaped(names.label(rank)) if names.split(rank)[0] else f"rank {rank}",
                tone,
            )


def _chart(name: str, timeline: Timeline, height: int, labels: Iterable[str], parts: Iterable[str]) -> str:
    size = f'height="{height + _AXIS_HEIGHT}"'
    plot = "".join([*parts, *_restarts(timeline, height), *_time_axis(timeline.seconds, height)])
    return (
        f'<div class="chart"><svg class="labels" {size}>{"".join(labels)}</svg>'
        f'<svg role="img" aria-label="{name}" {size}>{plot}</svg></div>'
    )


def _restarts(timeline: Timeline, height: int) -> Iterator[str]:
    for each in timeline.attempts[:-1]:
        if each.ended is not None:
            x = f"{100 * each.ended / timeline.seconds:.2f}%"
            tone = "skip" if is_planned(each.kind) else "fail"
            tip = f"<title>attempt {each.attempt + 1} ends</title>"
            yield f'<line class="restart {tone}" x1="{x}" x2="{x}" y1="-4" y2="{height}">{tip}</line>'


def is_planned(kind: str) -> bool:
    return kind in ("", "restart", "stopped")


def _time_axis(seconds: float, top: int) -> Iterator[str]:
    least = seconds / (_MOST_TICKS + 1)
    tick = next((step for step in _TIME_STEPS if step >= least), 0) or 86400 * _round_up(least / 86400)
    unit, letter = next(each for each in _TIME_UNITS if tick >= each[0])
    for number in range(int(seconds / tick) + 1):
        x, text = 100 * number * tick / seconds, f"{number * tick / unit:g}{letter}"
        anchor = "start" if x == 0 else "end" if x > 97 else "middle"
        yield f'<text x="{x:.2f}%" y="{top + _LABEL_HEIGHT}" text-anchor="{anchor}">{text}</text>'


def _upper(values: list[float]) -> float:
    """The 90th percentile."""
    return sorted(values)[len(values) * 9 // 10]


def _round_up(number: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(number))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= number)


def _label(y: float, text: str, tone: str = "") -> str:
    return f'<text class="{tone}" x="100%" y="{y:.1f}">{text}</text>'


def _box(kind: str, x: float, width: float, y: int, height: int, tip: str) -> str:
    place = f'x="{x:.2f}%" width="{width:.2f}%" y="{y}" height="{height}"'
    return f'<rect class="{kind}" {place}><title>{tip}</title></rect>'
