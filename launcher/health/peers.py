"""Hosts beside their peers: names that tell them apart, their versions and their speed."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

from dlaunch.launcher import formatting
from dlaunch.launcher.health.findings import Check

# Of the peers' median. A short probe on a busy host easily loses half.
_SLOW = 1 / 3
_ABSENT = "not installed"


def distinct(names: Sequence[str]) -> list[str]:
    """The second node on a host is `host#2`."""
    seen: Counter[str] = Counter()
    result = []
    for name in names:
        seen[name] += 1
        result.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return result


def compare_versions(versions: Mapping[str, Mapping[str, str]]) -> list[Check]:
    """The minority is blamed. In a tie, all are."""
    if len(versions) < 2:
        return []
    odd: dict[str, list[str]] = {host: [] for host in versions}
    names = sorted({name for found in versions.values() for name in found})
    for name in names:
        groups: dict[str, list[str]] = {}
        for host, found in versions.items():
            groups.setdefault(found.get(name, _ABSENT), []).append(host)
        for version, hosts in groups.items():
            others = [other for other in groups if other != version]
            rival = max(others, key=lambda other: len(groups[other]), default=None)
            if rival is not None and len(groups[rival]) >= len(hosts):
                for host in hosts:
                    odd[host].append(
                        f"{name} is {version} here, but {rival} on {formatting.some(groups[rival], limit=3)}"
                    )
    fix = "Install the same versions on every host, or start them all from one shared environment."
    same = f"{formatting.count(len(names), 'version')} compared; this host's are the usual ones"
    return [
        Check("versions", host, "warn", "; ".join(found), fix)
        if found
        else Check("versions", host, "ok", same)
        for host, found in odd.items()
    ]


def compare_compute(scores: Mapping[str, float | None]) -> list[Check]:
    if len(scores) < 2:
        return []
    checks = []
    for host, score in scores.items():
        peers = [other for name, other in scores.items() if other and name != host]
        if not score or not peers:
            checks.append(Check("speed", host, "skip", "no two compute scores to compare"))
            continue
        share = score / statistics.median(peers)
        detail = f"computes at {share:.0%} of its peers' median"
        fix = "Look for other work on this host (top), and for thermal or power throttling."
        slow = share < _SLOW
        checks.append(Check("speed", host, "warn" if slow else "ok", detail, fix if slow else None))
    return checks
