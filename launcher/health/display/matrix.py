"""The links as a square for the terminal. Colour only repeats what the characters say."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from rich.text import Text

from dlaunch.launcher.health.display.summary import STYLES, one_line
from dlaunch.launcher.health.findings import Findings, Link
from dlaunch.launcher.health.links.speed import delay

_WIDEST, _LONGEST_LABEL, _FIGURE_WIDTH = 100, 14, 9
_MARKS = {"ok": ".", "slow": "s", "broken": "X"}
_STYLES = {"ok": STYLES["ok"], "slow": STYLES["warn"], "broken": STYLES["fail"]}
_SEVERITY = list(_MARKS).index


def matrix(findings: Findings, width: int) -> Iterator[Text]:
    names = [one_line(host) for host in findings.hosts]
    label_width = min(max(map(len, names)), _LONGEST_LABEL)
    room = min(width, _WIDEST) - label_width - len(str(len(names))) - 1
    if len(names) * _FIGURE_WIDTH <= room:
        return _figures(findings, names, label_width)
    return _marks(findings, names, label_width, math.ceil(len(names) / max(room // 2, 8)))


def _figures(findings: Findings, names: Sequence[str], label_width: int) -> Iterator[Text]:
    links = {(link.source, link.target): link for link in findings.links}
    timed = any(link.bandwidth for link in findings.links)
    yield Text(f"Links from row to column, {'in MiB/s' if timed else 'by round trip'}", "bold")
    heads = [_tail(name, _FIGURE_WIDTH - 1) for name in names]
    numbered = heads != list(names)
    if numbered:
        heads = [str(number) for number in range(len(names))]
    labels = [
        _label(number if numbered else None, names, name, label_width) for number, name in enumerate(names)
    ]
    yield Text(" " * len(labels[0]) + "".join(head.rjust(_FIGURE_WIDTH) for head in heads), "dim")
    for source, label in zip(findings.hosts, labels, strict=True):
        line = Text(label)
        for target in findings.hosts:
            link = links.get((source, target))
            word = _figure(link, timed) if link else "-" if source == target else "?"
            line.append(word.rjust(_FIGURE_WIDTH), _STYLES[link.state] if link else "dim")
        yield line
    keys = ["* slow"] if any(link.state == "slow" for link in findings.links) else []
    keys += ["? not tried"] if len(links) < len(names) * (len(names) - 1) else []
    if keys:
        yield Text("   ".join(keys), "dim")


def _figure(link: Link, timed: bool) -> str:
    if link.state == "broken":
        return "BROKEN"
    if timed and link.bandwidth:
        mebibytes = link.bandwidth / 2**20
        word = f"{mebibytes:.{0 if mebibytes >= 10 else 1 if mebibytes >= 1 else 3}f}"
    else:
        word = delay(link.latency) if link.latency and not timed else "ok"
    return "*" + word if link.state == "slow" else word


def _marks(findings: Findings, names: Sequence[str], label_width: int, share: int) -> Iterator[Text]:
    """Each row and column stands for `share` hosts, and shows their worst link."""
    place = {host: number // share for number, host in enumerate(findings.hosts)}
    worst: dict[tuple[int | None, int | None], str] = {}
    for link in sorted(findings.links, key=lambda link: _SEVERITY(link.state)):
        worst[place.get(link.source), place.get(link.target)] = link.state
    grouping = f"; each mark is the worst of {share} by {share} hosts" if share > 1 else ""
    yield Text(f"Links from row to column{grouping}", "bold")
    firsts = range(0, len(names), share)
    labels = [_label(first, names, names[first], label_width) for first in firsts]
    ruler = "".join(str(first).ljust(8) for first in firsts[::4])
    yield Text((" " * (len(labels[0]) + 1) + ruler).rstrip(), "dim")
    for row, label in enumerate(labels):
        line = Text(label)
        for column in range(len(labels)):
            if state := worst.get((row, column)):
                line.append(" " + _MARKS[state], _STYLES[state])
            else:
                line.append(" \\" if row == column else "  ", "dim")
        line.rstrip()
        yield line
    yield Text(". ok   s slow   X broken   blank: not tried", "dim")


def _label(number: int | None, names: Sequence[str], name: str, width: int) -> str:
    prefix = "" if number is None else f"{number:>{len(str(len(names)))}} "
    return prefix + _tail(name.partition(".")[0] if _is_domain(name, width) else name, width).ljust(width)


def _is_domain(name: str, width: int) -> bool:
    return len(name) > width and name[0].isalpha()


def _tail(name: str, width: int) -> str:
    """Host names differ at the end."""
    return name if len(name) <= width else "~" + name[1 - width :]
