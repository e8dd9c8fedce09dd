"""Findings cut down to what a person reads: one headline, and rows into which like results are folded."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dlaunch.launcher.control.display import harmless
from dlaunch.launcher.formatting import count, duration, ranges, some
from dlaunch.launcher.health.findings import Check, Findings, Status

_ORDER = ("ok", "skip", "warn", "fail")
_ANY_HOST = "HOST"
STYLES = {"ok": "green", "skip": "dim", "warn": "bold yellow", "fail": "bold red"}


class Row(NamedTuple):
    status: Status
    name: str
    detail: str
    fix: str | None
    checks: Sequence[Check]

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(check.host for check in self.checks))


def rows(findings: Findings) -> list[Row]:
    """The worst come last, where a terminal leaves them in view."""
    groups: dict[tuple[object, ...], list[Check]] = {}
    seen: Counter[tuple[str, str]] = Counter()
    for check in findings.checks:
        if check.status == "ok":
            # Healthy hosts differ in figures that nobody acts on. One host's own checks stay apart.
            seen[check.name, check.host] += 1
            likeness: tuple[object, ...] = (seen[check.name, check.host],)
        else:
            likeness = (_anonymous(check.detail, check.host), _anonymous(check.fix or "", check.host))
        groups.setdefault((check.status, check.name, *likeness), []).append(check)
    names = {name: place for place, name in enumerate(dict.fromkeys(c.name for c in findings.checks))}
    return sorted(map(_fold, groups.values()), key=lambda row: (_ORDER.index(row.status), names[row.name]))


def _fold(checks: Sequence[Check]) -> Row:
    first = checks[0]
    detail, fix = first.detail, first.fix
    if any(check.detail != detail for check in checks):
        detail = f"{detail} (on {first.host})" if first.status == "ok" else _anonymous(detail, first.host)
    if fix and any(check.fix != fix for check in checks):
        fix = _anonymous(fix, first.host)
    return Row(first.status, first.name, detail, fix, checks)


def _anonymous(text: str, host: str) -> str:
    if not host or host not in text:
        return text
    return re.sub(rf"(?<![\w-]){re.escape(host)}(?![\w-])", _ANY_HOST, text)


def host_list(hosts: Sequence[str], everyone: Sequence[str]) -> str:
    """Such as "all 40" or "node[0-2,5], login"."""
    if len(hosts) > 1 and set(hosts) == set(everyone):
        return f"all {len(hosts)}"
    words = []
    for stem, run in itertools.groupby(hosts, key=_stem):
        names = list(run)
        numbers = [name[len(stem) :] for name in names]
        if len(names) < 3 or not all(numbers):
            words += names
        else:
            words.append(f"{stem}[{ranges(map(int, numbers), limit=6).replace(', ', ',')}]")
    return some(words, len(words), limit=4)


def _stem(host: str) -> str:
    """What precedes the final number. Leading zeros stay with it, so that the names can be rebuilt."""
    return re.sub(r"(?:[1-9][0-9]{0,8}|0)\Z", "", host)


def headline(findings: Findings) -> str:
    tally = Counter(check.status for check in findings.checks)
    parts = [
        f"{tally['fail']} failed" if tally["fail"] else "",
        count(tally["warn"], "warning") if tally["warn"] else "",
        f"{tally['ok']} passed",
        f"{tally['skip']} skipped" if tally["skip"] else "",
    ]
    hosts = count(len(findings.hosts), "host")
    return f"{', '.join(filter(None, parts))} on {hosts} in {duration(findings.seconds)}"


def verdict(findings: Findings) -> str:
    return {"ok": "Healthy", "warn": "Needs attention", "fail": "Unhealthy", "skip": "Nothing checked"}[
        findings.status
    ]


def culprits(findings: Findings) -> list[tuple[Status, str, str]]:
    """Such as ("fail", "Bad link", "node1 <-> node2")."""
    overloaded = findings.overloaded
    kinds: list[tuple[Status, str, list[str]]] = [
        ("fail", "Bad node", findings.bad_nodes),
        ("fail", "Bad link", [" <-> ".join(pair) for pair in findings.bad_links]),
        ("warn", "Overloaded node", overloaded),
        ("warn", "Slow node", [host for host in findings.slow_nodes if host not in overloaded]),
        ("warn", "Slow link", [" <-> ".join(pair) for pair in findings.slow_links]),
    ]
    return [(status, kind + "s" * (len(names) > 1), some(names)) for status, kind, names in kinds if names]


def one_line(text: str) -> str:
    """What a host reports is shown as text, never as markup or terminal escapes."""
    return " ".join(harmless(text).split())
