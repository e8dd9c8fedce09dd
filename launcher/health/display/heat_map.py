"""The links as an SVG square. Only links that were tried are drawn, so a sample of many hosts stays small."""

from __future__ import annotations

import html
from collections.abc import Iterator

from dlaunch.launcher.health.display.text import one_line
from dlaunch.launcher.health.findings import Findings, Link
from dlaunch.launcher.health.links.speed import delay, rate

SHADES = 5
_SIDE, _SMALLEST_CELL, _LARGEST_CELL, _CELL_WITH_FIGURES = 800, 12, 96, 72
_LONGEST_LABEL, _LETTER_WIDTH, _LINE_HEIGHT = 28, 7.4, 16


def escaped(text: str) -> str:
    return html.escape(one_line(text))


def heat_map(findings: Findings) -> str:
    place = {host: number for number, host in enumerate(findings.hosts)}
    cell = max(_SMALLEST_CELL, min(_SIDE // len(place), _LARGEST_CELL))
    labels = [_shortened(one_line(host)) for host in place]
    margin = round(max(map(len, labels)) * _LETTER_WIDTH) + 12
    upright = margin <= cell
    top, side = 24 if upright else margin, cell * len(place)
    parts = [f'<rect class="untried" width="{side}" height="{side}" rx="3"/>']
    for number, label in enumerate(map(html.escape, labels)):
        middle = (number + 0.5) * cell
        host = findings.hosts[number]
        blame = "fail" if host in findings.bad_nodes else "warn" if host in findings.slow_nodes else ""
        turn = 'text-anchor="middle"' if upright else f'transform="rotate(-90 {middle} -8)"'
        parts.append(f'<text class="host {blame}" x="-8" y="{middle}" text-anchor="end">{label}</text>')
        parts.append(
            f'<text class="host {blame}" x="{middle}" y="{-12 if upright else -8}" {turn}>{label}</text>'
        )
    best = fastest(findings)
    for link in findings.links:
        if link.source in place and link.target in place:
            parts += _cell(link, place[link.target] * cell, place[link.source] * cell, cell, best)
    width, height = margin + side, top + side
    return (
        f'<svg role="img" aria-label="Heat map of links" width="{width}" height="{height}" '
        f'viewBox="{-margin} {-top} {width} {height}">{"".join(parts)}</svg>'
    )


def fastest(findings: Findings) -> float:
    return max((link.bandwidth or 0.0 for link in findings.links), default=0.0)


def _cell(link: Link, x: int, y: int, side: int, best: float) -> Iterator[str]:
    shade = min(int(SHADES * link.bandwidth / best), SHADES - 1) if link.bandwidth else SHADES // 2
    figures = [rate(link.bandwidth)] if link.bandwidth else []
    figures += [delay(link.latency)] if link.latency else []
    tip = f"{link.source} to {link.target}: {', '.join(filter(None, [link.state, *figures, link.detail]))}"
    yield f'<g class="{f"shade{shade}" if link.state == "ok" else link.state}"><title>{escaped(tip)}</title>'
    yield f'<rect x="{x + 1}" y="{y + 1}" width="{side - 2}" height="{side - 2}" rx="{side // 16 + 1}"/>'
    if side >= _CELL_WITH_FIGURES:
        words = figures if link.state == "ok" else [link.state, *figures]
    else:
        words = {"ok": [], "slow": ["s"], "broken": ["&#215;"]}[link.state]
    for line, word in enumerate(words):
        drop = _LINE_HEIGHT * (line - (len(words) - 1) / 2)
        yield f'<text x="{x + side / 2}" y="{y + side / 2 + drop}">{word}</text>'
    yield "</g>"


def _shortened(name: str) -> str:
    half = _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[:half]}…{name[1 - half :]}"
