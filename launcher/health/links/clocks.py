"""Finds the hosts whose clocks differ from the others'."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence

from dlaunch.launcher.formatting import duration
from dlaunch.launcher.health.findings import Check, Link

_TOLERANCE = 0.5  # seconds; any working time service does far better
_FIX = "Synchronise the clock of {}: `timedatectl set-ntp true`, or `chronyc makestep`."

_Offsets = dict[str, tuple[float, float]]  # for each host, seconds ahead and the uncertainty of that


def clock_checks(hosts: Sequence[str], links: Iterable[Link]) -> list[Check]:
    neighbours: dict[str, list[tuple[str, float, float]]] = {host: [] for host in hosts}
    for link in links:
        if link.clock_offset is not None:
            neighbours[link.source].append((link.target, link.clock_offset, link.clock_error or 0.0))
            neighbours[link.target].append((link.source, -link.clock_offset, link.clock_error or 0.0))
    checks: dict[str, Check] = {}
    for host in hosts:
        if not neighbours[host]:
            checks[host] = Check("clock", host, "skip", "no working link to compare clocks over")
        elif host not in checks:
            group = _offsets_from(host, neighbours)
            middle = sorted(group, key=group.__getitem__)[len(group) // 2]
            checks.update(_compare(_offsets_from(middle, neighbours)))
    return [checks[host] for host in hosts]


def _offsets_from(origin: str, neighbours: dict[str, list[tuple[str, float, float]]]) -> _Offsets:
    """Add up offsets along the least uncertain path to each host."""
    found: _Offsets = {}
    paths = [(0.0, 0.0, origin)]
    while paths:
        error, offset, host = heapq.heappop(paths)
        if host not in found:
            found[host] = offset, error
            for peer, step, step_error in neighbours[host]:
                heapq.heappush(paths, (error + step_error, offset + step, peer))
    return found


def _compare(offsets: _Offsets) -> dict[str, Check]:
    odd = {host: offset for host, (offset, error) in offsets.items() if abs(offset) - error > _TOLERANCE}
    if 2 * len(odd) >= len(offsets):
        spread = max(offsets.values())[0] - min(offsets.values())[0]
        detail = f"the clocks differ by up to {duration(spread)}, and no majority says which is right"
        return {host: Check("clock", host, "warn", detail, _FIX.format("each host")) for host in offsets}
    checks = {host: Check("clock", host, "ok", "agrees with the other hosts") for host in offsets}
    for host, offset in odd.items():
        detail = f"{duration(abs(offset))} {'ahead of' if offset > 0 else 'behind'} the other hosts"
        checks[host] = Check("clock", host, "warn", detail, _FIX.format(host))
    return checks
