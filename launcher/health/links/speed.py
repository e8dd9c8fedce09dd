"""Which links are slow, compared with their peers and nothing else."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import median_high, median_low

from dlaunch.launcher.formatting import size
from dlaunch.launcher.health.findings import Link

Direction = tuple[str, str]
_Figure = tuple[float, str, str]  # and the ends of its link

# Wide margins: a busy machine varies several-fold, and a port that fell back a speed is ten times slower.
_BANDWIDTH_FACTOR = 5
_LATENCY_FACTOR, _LATENCY_MARGIN = 10, 0.005
_ENOUGH_FIGURES = 100


def rate(bandwidth: float) -> str:
    return f"{size(bandwidth)}/s"


def delay(seconds: float) -> str:
    if seconds < 0.000_999_5:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.999_5 else f"{seconds:.1f} s"


def slow_directions(links: Iterable[Link]) -> dict[Direction, str]:
    """Each slow direction, with the figures that show it.

    A link is held against the median of the links that avoid one of its ends. The median of all would not
    do: among three or four hosts, half of the links or more belong to any one slow node.
    """
    working = [link for link in links if link.state != "broken"]
    bandwidths = sorted((link.bandwidth, link.source, link.target) for link in working if link.bandwidth)
    latencies = sorted((link.latency, link.source, link.target) for link in working if link.latency)
    usual_bandwidth, usual_latency = {}, {}
    hosts = {end for link in working for end in (link.source, link.target)}
    bandwidths, latencies = _thinned(bandwidths), _thinned(latencies)
    for host in hosts:
        usual_bandwidth[host] = median_low(_avoiding(host, bandwidths) or [0.0])
        usual_latency[host] = median_high(_avoiding(host, latencies) or [float("inf")])
    slow = {}
    for link in working:
        ends = link.source, link.target
        # Two hosts have no peers, but each direction has the other.
        bandwidth = max(usual_bandwidth[end] for end in ends) or (bandwidths[-1][0] if bandwidths else 0.0)
        latency = min(usual_latency[end] for end in ends)
        if link.bandwidth and link.bandwidth * _BANDWIDTH_FACTOR < bandwidth:
            slow[ends] = f"{rate(link.bandwidth)} where {rate(bandwidth)} is usual"
        elif link.latency and link.latency > max(latency * _LATENCY_FACTOR, latency + _LATENCY_MARGIN):
            slow[ends] = f"a round trip of {delay(link.latency)} where {delay(latency)} is usual"
    return slow


def _thinned(ordered: list[_Figure]) -> list[_Figure]:
    """Evenly spaced ones have the same median, and keep the cost linear in the number of hosts."""
    return ordered[:: len(ordered) // _ENOUGH_FIGURES + 1]


def _avoiding(host: str, figures: Sequence[_Figure]) -> list[float]:
    return [figure for figure, source, target in figures if source != host and target != host]
