"""The nodes that the coordinator hears from, and the order in which they are seated."""

from __future__ import annotations

import itertools
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dlaunch.launcher import formatting
from dlaunch.launcher.rendezvous.messages import Node, RendezvousConfig, Status

_NAMES_SHOWN = 8


@dataclass
class Presence:
    status: Status
    joined: float
    heard: float


class Roster:
    """Hearing from a node, and finding the silent ones, take constant time whatever the job's size."""

    def __init__(self) -> None:
        self._nodes: OrderedDict[str, Presence] = OrderedDict()  # longest silent first
        self._claims: dict[int, list[str]] = {}
        self._claimants = 0

    def __len__(self) -> int:
        return len(self._nodes)

    def __iter__(self) -> Iterator[Presence]:
        return iter(self._nodes.values())

    def __contains__(self, node_id: str) -> bool:
        return node_id in self._nodes

    def __getitem__(self, node_id: str) -> Presence:
        return self._nodes[node_id]

    def hear(self, status: Status, now: float) -> None:
        node = status.node
        if presence := self._nodes.get(node.id):
            presence.status, presence.heard = status, now
            self._nodes.move_to_end(node.id)
            return
        self._nodes[node.id] = Presence(status, now, now)
        if node.claimed_rank is not None:
            self._claims.setdefault(node.claimed_rank, []).append(node.id)
            self._claimants += 1

    def remove(self, node_id: str) -> None:
        presence = self._nodes.pop(node_id, None)
        if presence and (rank := presence.status.node.claimed_rank) is not None:
            self._claims[rank].remove(node_id)
            self._claimants -= 1
            if not self._claims[rank]:
                del self._claims[rank]

    def longest_silent(self) -> Presence | None:
        return next(iter(self), None)

    def later_rivals(self, node: Node) -> list[Node]:
        """Nodes that came after `node` and claim its rank."""
        claimants = [] if node.claimed_rank is None else self._claims[node.claimed_rank]
        later = claimants[claimants.index(node.id) + 1 :] if claimants else []
        return [self._nodes[rival].status.node for rival in later]

    def contested(self) -> bool:
        return self._claimants > len(self._claims)

    def join_status(self, rules: RendezvousConfig) -> str:
        first = [presence.status.node for presence in itertools.islice(self, _NAMES_SHOWN)]
        here = formatting.some(sorted((node.host for node in first), key=natural), len(self))
        text = f"{len(self)} of {rules.min_nodes} nodes here ({here})"
        missing = rules.min_nodes - len(self)
        if missing <= 0:
            return f"{formatting.count(len(self), 'node')} here ({here})"
        if self._claimants < len(self):
            return f"{text}; {missing} missing"
        unclaimed = (rank for rank in range(rules.max_nodes) if rank not in self._claims)
        names = [_describe(rank, rules) for rank in itertools.islice(unclaimed, _NAMES_SHOWN)]
        return f"{text}; {missing} missing: {formatting.some(names, rules.max_nodes - len(self._claims))}"


def _describe(node_rank: int, rules: RendezvousConfig) -> str:
    known = node_rank < len(rules.expected_hosts)
    return f"{rules.expected_hosts[node_rank]} (node rank {node_rank})" if known else f"node rank {node_rank}"


def natural(name: str) -> list[tuple[int, str]]:
    """Sorts node2 before node10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name)]


def seat(candidates: Sequence[Node], previous: Sequence[str], limit: int) -> list[Node]:
    """Choose at most `limit` nodes and order them.

    A claimed rank is honoured first. Then nodes keep the place they had, so that a replacement takes
    the empty seat and nobody else's ranks move. The rest follow by name, the store's host first.
    """
    before = {node_id: place for place, node_id in enumerate(previous)}
    ordered = sorted(
        candidates,
        key=lambda node: (
            node.id not in before,
            node.claimed_rank is None,
            node.claimed_rank or 0,
            not node.serves_store,
            natural(node.host),
            node.nproc,
            node.id,
        ),
    )[:limit]
    seats: dict[int, Node] = {}
    for wish in (lambda node: node.claimed_rank, lambda node: before.get(node.id)):
        standing = []
        for node in ordered:
            place = wish(node)
            if place is not None and place < min(limit, len(candidates)) and place not in seats:
                seats[place] = node
            else:
                standing.append(node)
        ordered = standing
    rest = iter(ordered)
    return [seats.get(place) or next(rest) for place in range(len(seats) + len(ordered))]
