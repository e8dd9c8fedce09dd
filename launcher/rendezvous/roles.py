"""Which nodes run which roles, and what nodes and the coordinator tell each other of them. No I/O.

The placement follows from the roles and the number of nodes alone. The first role is the job's main one: it
has node 0, and the job's rank 0.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import field, replace

from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.frozen import dataclass
from dlaunch.store.address import join_host_port

MASTER_PORTS = 2  # torch's store and Paddle's; one port for each rank follows them


@dataclass(frozen=True)
class RoleShape:
    """What the rendezvous needs to know of a role."""

    name: str
    nproc: int = 1  # on each of its nodes; or the most on any
    nodes: int = 0  # 0: all
    by_node: tuple[int, ...] = ()  # its ranks on each node, where those differ
    is_awaited: bool = False  # by the others, until its ranks listen


@dataclass(frozen=True)
class RolePart:
    """A role in one attempt, and one node's part in it. The fields are those of an assignment."""

    name: str
    offset: int  # the job's number for its rank 0
    layout: list[list[int]]
    master_address: str
    master_ports: list[int]
    node_rank: int = -1  # among the role's nodes; -1 if this one is none of them
    first_rank: int = 0

    @property
    def role(self) -> str:
        return self.name


@dataclass(frozen=True)
class RoleStatus:
    """Of one node's ranks, in this attempt."""

    listening: bool = False  # all those whose ports other roles wait for
    done: bool = False  # all but the services' have ended well
    restarted: int = 0  # how many restarts of a rank the node has been granted
    failed: list[Failure] = field(default_factory=list)  # of the ranks that ask for the next ones


@dataclass(frozen=True)
class RoleOrder:
    listening: bool = False  # on all nodes
    restarted: int = 0  # as in the status, with those that are granted now
    restarts: int = 0  # that the job has spent


def place(roles: Sequence[RoleShape], nnodes: int) -> list[list[int]]:
    """Each role's ranks on each node. Those that want only some nodes take the next ones in turn."""
    placement, turn = [], 0
    for role in roles:
        own = {(turn + step) % nnodes for step in range(role.nodes or nnodes)}
        placement.append(list(role.by_node) or [role.nproc * (node in own) for node in range(nnodes)])
        turn += role.nodes
    return placement


def layout_of(sizes: Sequence[int]) -> list[list[int]]:
    """[nodes, ranks on each] for each run of equal nodes. Those without ranks are passed over."""
    return [[len(list(equal)), nproc] for nproc, equal in itertools.groupby(filter(None, sizes))]


def split_ports(roles: Sequence[RoleShape], ports: Sequence[int]) -> list[list[int]]:
    """A node holds ports for every role, since it joins before it knows which are its own."""
    starts = itertools.accumulate((MASTER_PORTS + role.nproc for role in roles), initial=0)
    return [list(ports[start:end]) for start, end in itertools.pairwise(starts)]


def endpoints(
    sizes: Sequence[int], addresses: Sequence[str], ports: Sequence[list[int]]
) -> tuple[list[int], str]:
    """A world's master ports, and its ranks' endpoints. Each argument has an entry for each node."""
    nodes = [node for node in zip(sizes, addresses, ports, strict=True) if node[0]]
    own = (
        join_host_port(address, port) for size, address, held in nodes for port in held[MASTER_PORTS:][:size]
    )
    return nodes[0][2][:MASTER_PORTS], ",".join(own)


def parts_by_node(
    roles: Sequence[RoleShape], addresses: Sequence[str], master_ports: Sequence[list[int]]
) -> list[list[RolePart]]:
    found, offset = [list[RolePart]() for _ in addresses], 0
    for role, sizes, ports in zip(roles, place(roles, len(addresses)), master_ports, strict=True):
        master = next(address for address, size in zip(addresses, sizes, strict=True) if size)
        absent = RolePart(role.name, offset, layout_of(sizes), master, ports)
        node_rank = first_rank = 0
        for own, size in zip(found, sizes, strict=True):
            own.append(replace(absent, node_rank=node_rank, first_rank=first_rank) if size else absent)
            node_rank, first_rank = node_rank + bool(size), first_rank + size
        offset += first_rank
    return found


def count_within_names(nodes: Sequence[tuple[str, int]]) -> list[tuple[int, int] | None]:
    """For torchrun's `--role`. From each node's name and size: its first rank under that name, and how many
    have it. None if all do."""
    firsts, totals = [], Counter[str]()
    for name, size in nodes:
        firsts.append((totals[name], name))
        totals[name] += size
    return [(first, totals[name]) if len(totals) > 1 else None for first, name in firsts]


def role_keys(role: str) -> str:
    """The prefix of its keys, below the attempt's."""
    return f"roles/{role}"
