"""Blames a node or a link for each direction that is broken or slow, and compares the clocks. Pure."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from statistics import median
from typing import Literal

from dlaunch.launcher.formatting import count, duration, some
from dlaunch.launcher.health.findings import Check, Fault, Findings, Link
from dlaunch.launcher.health.links.speed import delay, rate, slow_directions

_Side = tuple[str, Literal["in", "out"]]

_SHARE_THAT_BLAMES_A_NODE = 0.75
_TWO_HOSTS = "; with only two hosts, the fault may be in either of them or between them"
_OPEN_PORTS = "allow TCP between the job's hosts on all ports, since MPI, Gloo and NCCL pick theirs at random"
_FIXES: dict[Fault, str] = {
    "unresolved": "Add the name to DNS or /etc/hosts on {where}.",
    "no-route": "Check `ip route` and `ip link` on {where}, and any firewall rule that rejects packets.",
    "refused": f"Look for a firewall that rejects connections on {{where}}; {_OPEN_PORTS}.",
    "silent": f"Check the firewall, security group and cabling of {{where}}; {_OPEN_PORTS}.",
    "stranger": "Check that no other machine, proxy or NAT answers at the address of {where}.",
    "stalled": "Look for packet loss (`ip -s link`) or an overloaded machine on {where}.",
    "large-packets": "Set the same MTU (`ip link`) on {where} and on every switch port on the way.",
    "other": "Check the network settings and the limit on open files of {where}.",
}
_SPEED_FIX = (
    "Check the port speed (`ethtool`), error counters (`ip -s link`), traffic shaping (`tc qdisc`) "
    "and other traffic on {}."
)
_CLOCK_TOLERANCE = 0.5  # seconds; any working time service does far better
_CLOCK_FIX = "Synchronise the clock of {}: `timedatectl set-ntp true`, or `chronyc makestep`."

_Offsets = dict[str, tuple[float, float]]  # for each host, seconds ahead and the uncertainty of that


def diagnose(hosts: Sequence[str], links: Iterable[Link]) -> Findings:
    """The checks `links` and `clock` for each host."""
    known = set(hosts)
    links = [link for link in links if link.source in known and link.target in known]
    if len(hosts) < 2:
        return Findings(list(hosts), [])
    slow = slow_directions(links)
    links = [
        replace(link, state="slow", detail=slow[ends])
        if (ends := (link.source, link.target)) in slow
        else link
        for link in links
    ]
    bad_nodes, bad_links = _blame(hosts, links, "broken")
    sound = [link for link in links if link.state != "broken" and not _touches(link, bad_nodes)]
    slow_nodes, slow_links = _blame(hosts, sound, "slow")
    slow_links = {pair: found for pair, found in slow_links.items() if pair not in bad_links}

    note = _TWO_HOSTS if len(hosts) == 2 else ""
    checks = [_bad_node(host, found) for host, found in bad_nodes.items()]
    checks += [_bad_link(pair, found, note) for pair, found in bad_links.items()]
    checks += [_slow_node(host, found) for host, found in slow_nodes.items()]
    checks += [_slow_link(pair, found, note) for pair, found in slow_links.items()]
    blamed = {*bad_nodes, *slow_nodes, *(host for pair in [*bad_links, *slow_links] for host in pair)}
    checks += _unblamed(hosts, blamed, links)
    return Findings(
        list(hosts),
        checks + _clock_checks(hosts, links),
        links,
        bad_nodes=list(bad_nodes),
        bad_links=[list(pair) for pair in bad_links],
        slow_nodes=list(slow_nodes),
        slow_links=[list(pair) for pair in slow_links],
    )


def _blame(
    hosts: Sequence[str], links: Sequence[Link], state: str
) -> tuple[dict[str, list[Link]], dict[tuple[str, str], list[Link]]]:
    """Share out the links in `state` among nodes and pairs."""
    at_fault: set[_Side] = set()
    rest = links
    while worst := _worst_sides(rest, state):
        at_fault |= worst
        found = {host for host, _ in worst}
        rest = [link for link in rest if not _touches(link, found)]  # they say nothing of their other ends
    faulty = [link for link in links if link.state == state]
    faulty_hosts = {host for host, _ in at_fault}

    place = {host: index for index, host in enumerate(hosts)}
    nodes: dict[str, list[Link]] = {host: [] for host in hosts if host in faulty_hosts}
    pairs = defaultdict(list)
    for link in sorted(faulty, key=lambda link: sorted((place[link.source], place[link.target]))):
        for host, _ in at_fault.intersection(_sides(link)):
            nodes[host].append(link)
        if not _touches(link, nodes):
            first, second = sorted((link.source, link.target), key=place.__getitem__)
            pairs[first, second].append(link)
    return nodes, dict(pairs)


def _worst_sides(links: Sequence[Link], state: str) -> set[_Side]:
    """What a host accepts and what it sends count apart: a firewall often stops only one of them."""
    measured = Counter(side for link in links for side in _sides(link))
    faulty = [link for link in links if link.state == state]
    failures = Counter(side for link in faulty for side in _sides(link))
    shares = {side: times / measured[side] for side, times in failures.items() if times >= 2}
    highest = max([_SHARE_THAT_BLAMES_A_NODE, *shares.values()])
    suspects = {side for side, share in shares.items() if share == highest}
    # A host is not at fault for failing with peers that fail with everyone, unless all look alike.
    explanations = [suspects.intersection(_sides(link)) for link in faulty]
    certain = {side for sides in explanations if len(sides) == 1 for side in sides}
    return certain.union(*(sides for sides in explanations if not sides & certain))


def _sides(link: Link) -> tuple[_Side, _Side]:
    return (link.source, "out"), (link.target, "in")


def _touches(link: Link, hosts: Collection[str]) -> bool:
    return link.source in hosts or link.target in hosts


def _bad_node(host: str, links: Sequence[Link]) -> Check:
    sources = [link.source for link in links if link.target == host]
    targets = [link.target for link in links if link.source == host]
    parts = [f"cannot be reached from {some(sources, limit=3)}"] if sources else []
    if targets:
        parts.append(f"cannot reach {'them' if set(targets) == set(sources) else some(targets, limit=3)}")
    faults = Counter(link.fault for link in links)
    typical = max(links, key=lambda link: (faults[link.fault], link.target == host))
    fix = _FIXES[typical.fault or "other"].format(where=host)
    return Check("links", host, "fail", f"{' and '.join(parts)}: {typical.detail}", fix)


def _bad_link(pair: tuple[str, str], links: Sequence[Link], note: str) -> Check:
    link = links[0]
    back = ", nor the other way" if len(links) > 1 else ""
    detail = f"{link.source} cannot reach {link.target}{back}: {link.detail}{note}"
    return Check(
        "links", link.source, "fail", detail, _FIXES[link.fault or "other"].format(where=" and ".join(pair))
    )


def _slow_node(host: str, links: Sequence[Link]) -> Check:
    ways = sorted({"sending" if link.source == host else "receiving" for link in links}, reverse=True)
    peers = {link.target if link.source == host else link.source for link in links}
    typical = sorted(links, key=lambda link: link.bandwidth or 0.0)[len(links) // 2]
    detail = f"slow at {' and '.join(ways)} with {count(len(peers), 'peer')}: {typical.detail}"
    return Check("links", host, "warn", detail, _SPEED_FIX.format(host))


def _slow_link(pair: tuple[str, str], links: Sequence[Link], note: str) -> Check:
    link = min(links, key=lambda link: link.bandwidth or 0.0)
    back = " and back" if len(links) > 1 else ""
    detail = f"slow from {link.source} to {link.target}{back}: {link.detail}{note}"
    where = f"{' and '.join(pair)}, and on the switches between them"
    return Check("links", link.source, "warn", detail, _SPEED_FIX.format(where))


def _unblamed(hosts: Sequence[str], blamed: Collection[str], links: Sequence[Link]) -> list[Check]:
    """The figures are the whole cluster's, so that these checks fold into one row."""
    good = [link for link in links if link.state == "ok"]
    figures = []
    if bandwidths := [link.bandwidth for link in good if link.bandwidth]:
        figures.append(rate(median(bandwidths)))
    if latencies := [link.latency for link in good if link.latency]:
        figures.append(f"{delay(median(latencies))} round trip")
    detail = f"median {', '.join(figures)}" if figures else "working"
    pairs = len({frozenset((link.source, link.target)) for link in links})
    possible = len(hosts) * (len(hosts) - 1) // 2
    if pairs < possible:
        detail += f"; {pairs} of {possible} pairs tried"
    working = {host for link in good for host in (link.source, link.target)}
    return [
        Check("links", host, "ok", detail)
        if host in working
        else Check("links", host, "skip", "no healthy peer was measured against it")
        for host in hosts
        if host not in blamed
    ]


def _clock_checks(hosts: Sequence[str], links: Iterable[Link]) -> list[Check]:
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
            checks.update(_compare_clocks(_offsets_from(middle, neighbours)))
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


def _compare_clocks(offsets: _Offsets) -> dict[str, Check]:
    odd = {
        host: offset for host, (offset, error) in offsets.items() if abs(offset) - error > _CLOCK_TOLERANCE
    }
    if 2 * len(odd) >= len(offsets):
        spread = max(offsets.values())[0] - min(offsets.values())[0]
        detail = f"the clocks differ by up to {duration(spread)}, and no majority says which is right"
        return {
            host: Check("clock", host, "warn", detail, _CLOCK_FIX.format("each host")) for host in offsets
        }
    checks = {host: Check("clock", host, "ok", "agrees with the other hosts") for host in offsets}
    for host, offset in odd.items():
        detail = f"{duration(abs(offset))} {'ahead of' if offset > 0 else 'behind'} the other hosts"
        checks[host] = Check("clock", host, "warn", detail, _CLOCK_FIX.format(host))
    return checks
