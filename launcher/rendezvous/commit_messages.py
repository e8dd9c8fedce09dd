"""What nodes and the coordinator tell each other about commits. The bytes go another way: see commits/."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field

from dlaunch.launcher.frozen import dataclass

NODES_PER_PAGE = 64


def sources_key(node_rank: int) -> str:
    """Under the attempt's keys: the page of `Sources` for that node of the commit that it resumes from."""
    return f"commit-sources/{node_rank // NODES_PER_PAGE}"


class RanksByNode:
    """Each node's ranks in a layout, without a list as long as the job."""

    def __init__(self, layout: list[list[int]]) -> None:
        self._layout = layout
        self.world_size = sum(nodes * nproc for nodes, nproc in layout)

    def __len__(self) -> int:
        return sum(nodes for nodes, _ in self._layout)

    def __iter__(self) -> Iterator[range]:
        first = 0
        for nproc in (nproc for nodes, nproc in self._layout for _ in range(nodes)):
            yield range(first, first := first + nproc)

    def __getitem__(self, node_rank: int) -> range:
        first, left = 0, node_rank + len(self) * (node_rank < 0)
        for nodes, nproc in self._layout:
            if 0 <= left < nodes:
                return range(first + left * nproc, first + (left + 1) * nproc)
            first, left = first + nodes * nproc, left - nodes
        raise IndexError("the job has no such node")

    def locate(self, rank: int) -> tuple[int, int]:
        """Its node's rank, and its local rank there."""
        nodes_before = 0
        for nodes, nproc in self._layout:
            if rank < nodes * nproc:
                return nodes_before + rank // nproc, rank % nproc
            nodes_before, rank = nodes_before + nodes, rank - nodes * nproc
        raise ValueError("the job has no such rank")


@dataclass(frozen=True)
class Commit:
    serial: int  # rises with each commit, across attempts and launches
    step: int
    origin: str  # the attempt that made it
    layout: list[list[int]]  # of that attempt: [nodes, ranks on each] for each run of equal nodes
    interval: int = 1  # steps between commits, as the ranks had agreed by then

    @property
    def name(self) -> str:
        return f"step-{self.step:08}-{self.origin}-{self.serial}"

    @property
    def nodes(self) -> RanksByNode:
        return RanksByNode(self.layout)


@dataclass(frozen=True)
class Holding:
    """What one node has of a commit."""

    commit: Commit
    node_ranks: list[int]  # those whose ranks' own parts it has
    shared_parts: int  # all of the replicated values, in this many parts; or 0
    on_disk: bool = False
    has_all: bool = False  # in place of a long list of all node ranks


@dataclass(frozen=True)
class Secured:
    """The node's latest commit that all its ranks have written, and that another node has a copy of."""

    commit: Commit
    proposed_interval: int
    paused: bool = False


@dataclass(frozen=True)
class CommitStatus:
    holdings: list[Holding] = field(default_factory=list)
    port: int = 0  # where it serves them
    attempt: int = -1  # the last in which a rank here made a State
    secured: Secured | None = None  # in that attempt
    is_saving: bool = False
    outdated: int = -1  # an attempt that was planned before another job's last write to the folder was seen
    # Commits with a part whose every copy fails its checksum.
    damaged: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Save:
    name: str
    previous: str  # the newest that is whole on disk already. All other earlier ones may go
    with_copies: bool  # also write other nodes' parts, in case they cannot


@dataclass(frozen=True)
class CommitOrder:
    attempt: int
    stable: int = 0  # the serial of the latest commit that all nodes have secured; earlier ones may go
    interval: int = 1
    pause: bool = False  # the ranks are to stop after their next commit
    over: bool = False  # a rank has ended, so no further commit can be complete
    refusal: str = ""
    save: Save | None = None


@dataclass(frozen=True)
class Resume:
    commit: Commit
    shared_parts: int
    # If that commit's copies were cut short: an earlier one, to keep until the next is stable.
    fallback: Commit | None = None


@dataclass(frozen=True)
class Sources:
    """The "host:port" of nodes that have each piece."""

    own: list[list[str]]  # by node rank, from the first of the page
    shared: list[str]
