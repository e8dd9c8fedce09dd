"""The coordinator's durable state: all that a successor needs to carry the job on."""

from __future__ import annotations

import dataclasses
import ipaddress
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.rendezvous.messages import Assignment, Halt, Node, Status
from dlaunch.store.address import join_host_port

MASTER_PORTS = 2  # torch's store and Paddle's; one port for each rank follows them


@dataclass(frozen=True)
class NodeSlot:
    id: str
    host: str
    nproc: int
    address: str
    claimed_rank: int | None = None

    def node(self) -> Node:
        return Node(self.id, self.host, self.nproc, self.claimed_rank)


@dataclass
class JobState:
    run: str
    epoch: int
    host: str  # whose settings and versions the others are compared with
    settings: dict[str, str]
    versions: dict[str, str]
    phase: Literal["gather", "run", "halt", "done"] = "gather"
    attempt: int = -1
    keys: str = ""
    slots: list[NodeSlot] = field(default_factory=list)
    master_ports: list[int] = field(default_factory=list)
    restarts: int = 0
    quick_failures: int = 0  # attempts in a row that failed at once
    halt: Halt | None = None
    failed: bool = False  # the halt is for a failure, not for a stop or a change of size
    stop: Failure | None = None  # the job is to end for this reason
    lost: dict[str, Failure] = field(default_factory=dict)  # seats whose node fell silent
    departed: list[str] = field(default_factory=list)  # seats given up once their ranks had ended
    outcome: Outcome | None = None  # of the last attempt that failed, or of the job once done
    notes: list[str] = field(default_factory=list)
    casualties: list[Failure] = field(default_factory=list)  # of a tolerant job
    earlier_run: str = ""  # a finished run whose nodes may not have heard how it ended
    earlier_outcome: Outcome | None = None

    def begin_attempt(self, statuses: Sequence[Status]) -> str:
        """NodeSlot these nodes, in this order. Returns all ranks' endpoints."""
        nodes = [status.node for status in statuses]
        self.slots = [
            NodeSlot(node.id, node.host, node.nproc, address, node.claimed_rank)
            for node, address in zip(nodes, _reachable_addresses(nodes), strict=True)
        ]
        self.attempt += 1
        # With the epoch in it, a deposed coordinator cannot write into its successor's attempt.
        self.keys = f"{self.run}/{self.attempt}.{self.epoch}"
        self.master_ports = statuses[0].ports[:MASTER_PORTS]
        self.phase, self.halt, self.failed, self.lost = "run", None, False, {}
        self.departed = []
        return ",".join(
            join_host_port(seat.address, port)
            for seat, status in zip(self.slots, statuses, strict=True)
            for port in status.ports[MASTER_PORTS:]
        )

    def ending(self, cause: Failure | None) -> Outcome:
        return Outcome(cause, attempts=self.attempt + 1, casualties=self.casualties)

    def assignments(self) -> dict[str, Assignment]:
        if not self.slots:
            return {}
        sizes = [seat.nproc for seat in self.slots]
        layout = [[len(list(equal)), nproc] for nproc, equal in itertools.groupby(sizes)]
        master = self.slots[0].address
        first = Assignment(
            self.attempt, self.keys, self.restarts, 0, 0, layout, master, master, self.master_ports
        )
        return {
            seat.id: dataclasses.replace(first, node_rank=place, first_rank=first_rank, address=seat.address)
            for place, (seat, first_rank) in enumerate(
                zip(self.slots, itertools.accumulate(sizes, initial=0), strict=False)
            )
        }


def _reachable_addresses(nodes: Sequence[Node]) -> list[str]:
    """A node that reaches the store over loopback is its host, so others reach it as they do the store."""
    local = [not node.address or ipaddress.ip_address(node.address).is_loopback for node in nodes]
    remote = next((node for node, is_local in zip(nodes, local, strict=True) if not is_local), None)
    return [
        remote.store_address if is_local and remote else node.address
        for node, is_local in zip(nodes, local, strict=True)
    ]
