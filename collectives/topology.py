"""Which of a group's ranks share a node."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Topology(NamedTuple):
    """A node is the launcher's. Several may be on one machine, as under `--hosts localhost,localhost`."""

    nodes: tuple[int, ...]  # each rank's, numbered as in the job

    @classmethod
    def from_layout(cls, layout: Iterable[Sequence[int]]) -> Topology:
        """`layout` has [nodes, ranks on each] for each run of equal nodes."""
        sizes = [nproc for nodes, nproc in layout for _ in range(nodes)]
        return cls(tuple([node for node, nproc in enumerate(sizes) for _ in range(nproc)]))

    @property
    def on_one_node(self) -> bool:
        return len(set(self.nodes)) == 1

    def subgroup(self, ranks: Iterable[int]) -> Topology:
        return Topology(tuple([self.nodes[rank] for rank in ranks]))

    def ranks_on(self, node: int) -> list[int]:
        return [rank for rank, its_node in enumerate(self.nodes) if its_node == node]
