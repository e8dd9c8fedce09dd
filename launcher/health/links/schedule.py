"""Which host probes which, and when. Pure: the same hosts and results give the same rounds on every node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from dlaunch.launcher.health.findings import Link
from dlaunch.launcher.health.links.speed import Direction, slow_directions

ALL_PAIRS_UP_TO = 32
_SAMPLED_PEERS = 6
_NEW_PEERS = 4
_SECOND_CHANCES = 3
_MOST_ALONE = 12


class Round(NamedTuple):
    """Probes that run at the same time. When they measure bandwidth, no host is in two of them."""

    probes: list[Direction]  # source and target
    bandwidth: bool


class LinkSchedule:
    """Iterate over it for the rounds, and `record` the results of each before taking the next.

    Reachability is tried for all pairs at once, so a dead host costs two timeouts and not one in each round.
    """

    def __init__(self, hosts: Sequence[str], bandwidth: bool = True) -> None:
        self.hosts = list(hosts)
        self.rounds_done = 0
        self._bandwidth = bandwidth
        self._best: dict[Direction, Link] = {}
        self._retried: set[Direction] = set()
        self._pairings = _pairings(self.hosts)
        self._planned = 1 + 2 * len(self._pairings) * bandwidth if self._pairings else 0

    @property
    def rounds_expected(self) -> int:
        """Grows when suspects are measured again."""
        return max(self._planned, self.rounds_done + 1)

    @property
    def links(self) -> list[Link]:
        return [link for _, link in sorted(self._best.items())]

    def record(self, links: Iterable[Link]) -> None:
        for link in links:
            if link.source in self.hosts and link.target in self.hosts:
                self._best[link.source, link.target] = _merge(
                    self._best.get((link.source, link.target)), link
                )

    def drop(self, host: str) -> None:
        """Leave out a host that stopped answering. That is its own finding, and says nothing of its links."""
        self.hosts = [other for other in self.hosts if other != host]
        self._best = {ends: link for ends, link in self._best.items() if host not in ends}

    def __iter__(self) -> Iterator[Round]:
        for probes, bandwidth in self._rounds():
            present = set(self.hosts)
            if probes := [ends for ends in probes if present.issuperset(ends)]:
                yield Round(probes, bandwidth)
                self.rounds_done += 1

    def _rounds(self) -> Iterator[Round]:
        yield from self._measure(self._pairings)
        if len(self._pairings) < len(self.hosts) - 1:
            yield from self._measure(_packed(self._new_pairs()))
        for chance in range(_SECOND_CHANCES):
            suspects = sorted(slow_directions(self.links), key=self._likeliest_noise)
            if chance == 0 and len(suspects) > _MOST_ALONE:
                again = _packed(suspects)
            else:
                again = [[ends] for ends in suspects[:_MOST_ALONE]]
            self._planned = self.rounds_done + len(again)
            for probes in again:
                yield Round(probes, self._bandwidth)
        yield from self._retry_broken(self._bandwidth)

    def _measure(self, pairings: list[list[Direction]]) -> Iterator[Round]:
        directed = [probes for pairs in pairings for probes in (pairs, [(b, a) for a, b in pairs])]
        self._planned = self.rounds_done + 1 + len(directed) * self._bandwidth
        yield Round([ends for probes in directed for ends in probes], bandwidth=False)
        yield from self._retry_broken(bandwidth=False)
        if self._bandwidth:
            for probes in directed:
                yield Round([ends for ends in probes if not self._is_broken(ends)], bandwidth=True)
            yield from self._retry_broken(bandwidth=True)

    def _retry_broken(self, bandwidth: bool) -> Iterator[Round]:
        """In the way that it failed: some links break only under load."""
        broken = sorted(ends for ends in self._best if self._is_broken(ends) and ends not in self._retried)
        self._retried.update(broken)
        again = _packed(broken) if bandwidth else [broken] if broken else []
        self._planned += len(again)
        for probes in again:
            yield Round(probes, bandwidth)

    def _is_broken(self, ends: Direction) -> bool:
        return ends in self._best and self._best[ends].state == "broken"

    def _likeliest_noise(self, ends: Direction) -> tuple[float, Direction]:
        return -(self._best[ends].bandwidth or 0.0), ends

    def _new_pairs(self) -> list[Direction]:
        """Give each end of a broken or slow link new peers, from the hosts with the fewest such links."""
        troubled = [*filter(self._is_broken, self._best), *slow_directions(self.links)]
        trouble = Counter(host for ends in troubled for host in ends)
        met = {frozenset(ends) for ends in self._best}
        used: Counter[str] = Counter()
        pairs = []
        for suspect in (host for host in self.hosts if trouble[host]):
            unmet = [host for host in self.hosts if host != suspect and frozenset((suspect, host)) not in met]
            # One bad peer spoils two directions, which says nothing against the host itself.
            for peer in sorted(unmet, key=lambda host: (max(trouble[host], 2), used[host]))[:_NEW_PEERS]:
                pairs.append((suspect, peer))
                met.add(frozenset((suspect, peer)))
                used[peer] += 1
        return pairs


def _pairings(hosts: Sequence[str]) -> list[list[Direction]]:
    """A round-robin tournament by the circle method, or evenly spaced rounds of it for many hosts."""
    if len(hosts) < 2:
        return []
    circle = len(hosts) - 1 + len(hosts) % 2  # odd; with an even count the last host sits in the middle
    turns: Iterable[int] = range(circle)
    if len(hosts) > ALL_PAIRS_UP_TO:
        # Turns 0 and 1 chain all hosts together, so that no split of the network escapes the sample.
        turns = [0, *(1 + step * circle // _SAMPLED_PEERS for step in range(_SAMPLED_PEERS - 1))]
    pairings = []
    for turn in turns:
        pairs = [((turn + step) % circle, (turn - step) % circle) for step in range(1, circle // 2 + 1)]
        if circle < len(hosts):
            pairs.append((turn, circle))
        pairings.append([(hosts[one], hosts[other]) for one, other in pairs])
    return pairings


def _packed(pairs: Iterable[Direction]) -> list[list[Direction]]:
    """Few rounds in which no host is in two pairs."""
    rounds: list[tuple[set[str], list[Direction]]] = []
    for pair in pairs:
        free = next((round_ for round_ in rounds if round_[0].isdisjoint(pair)), None)
        if free is None:
            rounds.append(free := (set(), []))
        free[0].update(pair)
        free[1].append(pair)
    return [members for _, members in rounds]


def _merge(old: Link | None, new: Link) -> Link:
    """The latest word on whether it works, and the best of each figure: noise only ever makes one worse."""
    if old is None or "broken" in (old.state, new.state):
        return new
    quickest = min(old, new, key=lambda link: link.latency or float("inf"))
    return replace(quickest, bandwidth=max(old.bandwidth or 0.0, new.bandwidth or 0.0) or None)
