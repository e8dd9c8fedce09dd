"""The nodes that the coordinator hears from, and the node rank that each is given."""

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
class Heartbeat:
    status: Status
    joined: float
    heard: float


class Roster:
    """Hearing from a node, and finding the silent ones, take constant time whatever the job's size."""

    def __init__(self) -> None:
        self._nodes: OrderedDict[str, Heartbeat] = OrderedDict()  # longest silent first
        self._claims: dict[int, list[str]] = {}
        self._claimants = 0

    def __len__(self) -> int:
        return len(self._nodes)

    def __iter__(self) -> Iterator[Heartbeat]:
        return iter(self._nodes.values())

    def __contains__(self, node_id: str) -> bool:
        return node_id in self._nodes

    def __getitem__(self, node_id: str) -> Heartbeat:
        return self._nodes[node_id]

    def hear(self, status: Status, now: float) -> None:
        node = status.node
        if last := self._nodes.get(node.id):
            last.status, last.heard = status, now
            self._nodes.move_to_end(node.id)
            return
        self._nodes[node.id] = Heartbeat(status, now, now)
        if node.claimed_rank is not None:
            self._claims.setdefault(node.claimed_rank, []).append(node.id)
            self._claimants += 1

    def remove(self, node_id: str) -> None:
        last = self._nodes.pop(node_id, None)
        if last and (rank := last.status.node.claimed_rank) is not None:
            self._claims[rank].remove(node_id)
            self._claimants -= 1
            if not self._claims[rank]:
                del self._claims[rank]

    def longest_silent(self) -> Heartbeat | None:
        return next(iter(self), None)

    def later_rivals(self, node: Node) -> list[Node]:
        """Nodes that came after `node` and claim its rank."""
        claimants = [] if node.claimed_rank is None else self._claims[node.claimed_rank]
        later = claimants[claimants.index(node.id) + 1 :] if claimants else []
        return [self._nodes[rival].status.node for rival in later]

    def contested(self) -> bool:
        return self._claimants > len(self._claims)

    def join_status(self, config: RendezvousConfig) -> str:
        first = [last.status.node for last in itertools.islice(self, _NAMES_SHOWN)]
        here = formatting.some(sorted((node.host for node in first), key=natural), len(self))
        text = f"{len(self)} of {config.min_nodes} nodes here ({here})"
        missing = config.min_nodes - len(self)
        if missing <= 0:
            return f"{formatting.count(len(self), 'node')} here ({here})"
        if self._claimants < len(self):
            return f"{text}; {missing} missing"
        unclaimed = (rank for rank in range(config.max_nodes) if rank not in self._claims)
        names = [_describe(rank, config) for rank in itertools.islice(unclaimed, _NAMES_SHOWN)]
        return f"{text}; {missing} missing: {formatting.some(names, config.max_nodes - len(self._claims))}"

    def advice(self) -> str:
        """While all that have come are on the store's machine."""
        first = [last.status.node for last in itertools.islice(self, _NAMES_SHOWN)]
        is_one_machine = len({node.host for node in first}) == 1
        return next((node.if_alone for node in first if node.if_alone and is_one_machine), "")


def _describe(node_rank: int, config: RendezvousConfig) -> str:
    known = node_rank < len(config.expected_hosts)
    return (
        f"{config.expected_hosts[node_rank]} (node rank {node_rank})" if known else f"node rank {node_rank}"
    )


def natural(name: str) -> list[tuple[int, str]]:
    """Sorts node2 before node10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name)]


def assign_node_ranks(candidates: Sequence[Node], previous: Sequence[str], limit: int) -> list[Node]:
    """Choose at most `limit` nodes and order them.

    A claimed rank is honoured first. Then nodes keep the rank they had, so that a replacement takes
    the free one and nobody else's ranks move. The rest follow by name, the store's host first.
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
    taken: dict[int, Node] = {}
    for wish in (lambda node: node.claimed_rank, lambda node: before.get(node.id)):
        unplaced = []
        for node in ordered:
            place = wish(node)
            if place is not None and place < min(limit, len(candidates)) and place not in taken:
                taken[place] = node
            else:
                unplaced.append(node)
        ordered = unplaced
    rest = iter(ordered)
    return [taken.get(place) or next(rest) for place in range(len(taken) + len(ordered))]
