"""The coordinator's durable state: all that a successor needs to carry the job on.

    gather ──► run ──► halt ──► gather (a restart, or a change of size)
       └────────┴────────┴────► done

Each arrow is a method here; phases.py decides when to take it.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from dlaunch.launcher import formatting
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.rendezvous.commit_messages import Commit, Resume, Save, ranks_by_node
from dlaunch.launcher.rendezvous.eviction import Evictions
from dlaunch.launcher.rendezvous.messages import Assignment, Halt, Node, Order, RendezvousConfig, Status
from dlaunch.launcher.rendezvous.roster import assign_node_ranks
from dlaunch.store import net
from dlaunch.store.address import join_host_port

MASTER_PORTS = 2  # torch's store and Paddle's; one port for each rank follows them
QUICK_FAILURE = 3.0
MAX_BACKOFF = 30.0
# An attempt's keys are freed more than once: a lost node's ranks may have written more since.
_TIMES_FREED = 4


@dataclass(frozen=True)
class NodeSlot:
    """A node of the attempt. Its index is its node rank."""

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
    settings: dict[str, str] = field(repr=False)
    versions: dict[str, str] = field(repr=False)
    phase: Literal["gather", "run", "halt", "done"] = "gather"
    attempt: int = -1
    key_prefix: str = ""
    ended: list[str] = field(default_factory=list)  # the key prefixes of the last attempts, newest first
    slots: list[NodeSlot] = field(default_factory=list)
    master_ports: list[int] = field(default_factory=list)
    restarts: int = 0
    quick_failures: int = 0  # attempts in a row that failed at once
    halt: Halt | None = None
    stop: Failure | None = None  # the job is to end for this reason
    lost: dict[str, Failure] = field(default_factory=dict)  # nodes that went while their ranks ran
    departed: list[str] = field(default_factory=list)  # nodes that went once their ranks had ended
    outcome: Outcome | None = None  # of the last attempt that failed, or of the job once done
    notes: list[str] = field(default_factory=list)
    evictions: Evictions = field(default_factory=Evictions)
    resume: Resume | None = None  # where this attempt began
    first_serial: int = 1  # of its commits
    # The latest, or an earlier one: only the first is worth a write to the store.
    stable: Commit | None = None
    save: Save | None = None
    damaged: list[str] = field(default_factory=list)  # commits
    earlier_run: str = ""  # a finished run whose nodes may not have heard how it ended
    earlier_outcome: Outcome | None = None

    def begin_attempt(self, statuses: Sequence[Status], notes: list[str]) -> str:
        """On these nodes, in this order. Returns all ranks' endpoints."""
        nodes = [status.node for status in statuses]
        notes = [*self.evictions.conclude(nodes, [slot.id for slot in self.slots]), *notes]
        self.slots = [
            NodeSlot(node.id, node.host, node.nproc, address, node.claimed_rank)
            for node, address in zip(nodes, reachable_addresses(nodes), strict=True)
        ]
        self.attempt += 1
        # With the epoch in it, a deposed coordinator cannot write into its successor's attempt.
        self.key_prefix = f"{self.run}/{self.attempt}.{self.epoch}"
        self.master_ports = statuses[0].ports[:MASTER_PORTS]
        self.phase, self.halt, self.lost, self.departed, self.notes = "run", None, {}, [], notes
        return ",".join(
            join_host_port(slot.address, port)
            for slot, status in zip(self.slots, statuses, strict=True)
            for port in status.ports[MASTER_PORTS:]
        )

    def begin_halt(self, halt: Halt) -> None:
        self.phase, self.halt = "halt", halt

    def begin_gather(self, failed: Outcome | None, present: Collection[str]) -> None:
        self.phase, self.outcome = "gather", failed
        self.ended = [self.key_prefix, *self.ended][:_TIMES_FREED]
        self.departed = [slot.id for slot in self.slots if slot.id not in present]

    def finish(self, outcome: Outcome) -> None:
        self.phase, self.outcome = "done", dataclasses.replace(outcome, whole_job=True)

    def choose_nodes(self, candidates: Sequence[Node], config: RendezvousConfig) -> list[Node]:
        """For the next attempt, in the order of their node ranks."""
        previous = self.evictions.previous([slot.id for slot in self.slots])
        return assign_node_ranks(
            self.evictions.eligible(candidates, config.min_nodes), previous, config.max_nodes
        )

    def spend_restart(self, cause: Failure, ran_for: float) -> float:
        """Returns how long to wait first. That grows while attempts keep failing at once."""
        self.evictions.hear(
            next((slot.node() for slot, ranks in self.ranks() if cause.rank in ranks), None), cause
        )
        self.restarts += 1
        self.quick_failures = self.quick_failures + 1 if ran_for < QUICK_FAILURE else 0
        return min(MAX_BACKOFF, 0.5 * 2 ** min(self.quick_failures - 2, 10)) if self.quick_failures > 1 else 0

    @property
    def halts_for_failure(self) -> bool:
        """And not for a stop, or a change of size."""
        return self.phase == "halt" and self.halt is not None and self.halt.after_failure

    @property
    def layout(self) -> list[list[int]]:
        sizes = (slot.nproc for slot in self.slots)
        return [[len(list(equal)), nproc] for nproc, equal in itertools.groupby(sizes)]

    def ranks(self) -> list[tuple[NodeSlot, range]]:
        return list(zip(self.slots, ranks_by_node(self.layout), strict=True))

    def ending(self, cause: Failure | None) -> Outcome:
        return Outcome(cause, attempts=self.attempt + 1)

    def assignments(self) -> dict[str, Assignment]:
        if not self.slots:
            return {}
        master = self.slots[0].address
        header = self.attempt, self.key_prefix, self.restarts
        first = Assignment(
            *header, 0, 0, self.layout, master, master, self.master_ports, self.resume, self.first_serial
        )
        return {
            slot.id: dataclasses.replace(first, node_rank=index, first_rank=ranks.start, address=slot.address)
            for index, (slot, ranks) in enumerate(self.ranks())
        }

    def order(
        self, leader: str, node_id: str, assignment: Assignment | None, started: bool, join_status: str
    ) -> Order:
        """For one node. `started` says that it has been heard from in this attempt."""
        header = (self.epoch, leader, self.run, self.attempt)
        if self.phase == "done":
            return Order("done", *header, outcome=self.outcome)
        if self.phase == "gather":
            return Order("wait", *header, join_status=join_status, previous=self.outcome)
        if assignment is None:
            text = f"the job runs on {formatting.count(len(self.slots), 'node')}; this one stands by"
            if node_id in self.evictions.left_out:
                text += ", since it was the cause twice running"
            return Order("wait", *header, join_status=text)
        if self.phase == "halt":
            return Order("halt", *header, halt=self.halt)
        if started:
            return Order("run", *header)
        return Order("run", *header, assignment=assignment, previous=self.outcome, notes=self.notes)


def reachable_addresses(nodes: Sequence[Node]) -> list[str]:
    """Others reach the store's node as they do the store, and so any node that reaches it over loopback."""
    local = [not node.address or net.is_loopback(node.address) for node in nodes]
    others = (node for node, is_local in zip(nodes, local, strict=True) if not is_local)
    remote = min(others, key=lambda node: node.serves_store, default=None)
    return [
        remote.store_address if remote and (is_local or node.serves_store) else node.address
        for node, is_local in zip(nodes, local, strict=True)
    ]
