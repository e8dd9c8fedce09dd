"""`--html`: one page that needs no script and no other file."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence

from dlaunch.launcher.control.page import document
from dlaunch.launcher.control.page.document import escaped, prose
from dlaunch.launcher.health.display import summary
from dlaunch.launcher.health.display.summary import one_line
from dlaunch.launcher.health.findings import Findings, Link
from dlaunch.launcher.health.links.speed import delay, rate

_SHADES = 5
_SIDE, _SMALLEST_CELL, _LARGEST_CELL, _CELL_WITH_FIGURES = 800, 12, 96, 72
_LONGEST_LABEL, _LETTER_WIDTH, _LINE_HEIGHT = 28, 7.4, 16


def as_html(findings: Findings) -> str:
    style = document.stylesheet(__package__, "page.css")
    return document.as_html(f"{summary.verdict(findings)}: dlaunch health-check", style, _body(findings))


def _body(findings: Findings) -> Iterator[str]:
    yield f'<header class="{findings.status}">'
    yield document.dateline("dlaunch health-check")
    yield f"<h1>{summary.verdict(findings)}</h1><p>{summary.headline(findings)}</p>"
    for status, kind, names in summary.culprits(findings):
        yield f'<p class="culprit {status}"><b>{kind}</b> {escaped(names.replace(" <-> ", " ↔ "))}</p>'
    yield "</header>"
    rows = summary.rows(findings)
    problems = [row for status in ("fail", "warn") for row in rows if row.status == status]
    others = [row for row in rows if row.status in ("ok", "skip")]
    yield from _table("What to fix", problems, findings)
    if findings.links:
        yield "<section><h2>Links</h2>"
        yield '<p class="quiet">From row to column. Point at a cell for its figures.</p>'
        yield f'<div class="map">{_heat_map(findings)}</div>{_legend(findings)}</section>'
    yield from _table("Other checks" if problems else "Checks", others, findings)


def _table(title: str, rows: Sequence[summary.Row], findings: Findings) -> Iterator[str]:
    if not rows:
        return
    yield f"<section><h2>{title}</h2><table>"
    yield "<tr><th>Status</th><th>Check</th><th>Hosts</th><th>Detail</th></tr>"
    for row in rows:
        yield f'<tr class="{row.status}"><td><span class="badge">{row.status}</span></td>'
        hosts = summary.host_list(row.hosts, findings.hosts)
        yield f"<td>{escaped(row.name)}</td><td>{escaped(hosts)}</td><td>"
        if any(check.detail != row.detail for check in row.checks) or 4 < len(row.hosts) < len(
            findings.hosts
        ):
            yield f"<details><summary>{prose(row.detail)}</summary>"
            yield from (f"<p><b>{escaped(check.host)}</b> {prose(check.detail)}</p>" for check in row.checks)
            yield "</details>"
        else:
            yield prose(row.detail)
        if row.fix:
            yield f'<p class="fix"><b>Fix:</b> {prose(row.fix)}</p>'
        yield "</td></tr>"
    yield "</table></section>"


def _legend(findings: Findings) -> str:
    if best := _fastest(findings):
        scale = (
            "".join(f'<i class="shade{shade}"></i>' for shade in range(_SHADES)) + f" ok, up to {rate(best)}"
        )
    else:
        scale = f'<i class="shade{_SHADES // 2}"></i> ok'
    kinds = {"slow": "slow", "broken": "broken", "untried": "not tried"}
    keys = [scale, *(f'<i class="{kind}"></i> {word}' for kind, word in kinds.items())]
    return document.legend(keys)


def _heat_map(findings: Findings) -> str:
    """An SVG square. Only links that were tried are drawn, so a sample of many hosts stays small."""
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
    best = _fastest(findings)
    for link in findings.links:
        if link.source in place and link.target in place:
            parts += _cell(link, place[link.target] * cell, place[link.source] * cell, cell, best)
    width, height = margin + side, top + side
    return (
        f'<svg role="img" aria-label="Heat map of links" width="{width}" height="{height}" '
        f'viewBox="{-margin} {-top} {width} {height}">{"".join(parts)}</svg>'
    )


def _fastest(findings: Findings) -> float:
    return max((link.bandwidth or 0.0 for link in findings.links), default=0.0)


def _cell(link: Link, x: int, y: int, side: int, best: float) -> Iterator[str]:
    shade = min(int(_SHADES * link.bandwidth / best), _SHADES - 1) if link.bandwidth else _SHADES // 2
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
