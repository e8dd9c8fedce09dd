"""The coordinator's durable state: all that a successor needs to carry the job on.

    gather ──► run ──► halt ──► gather (a restart, or a change of size)
       └────────┴────────┴────► done

Each arrow is a method here; phases.py decides when to take it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import field
from typing import Any, Literal

from dlaunch.collectives.environment import ENDPOINTS_KEY
from dlaunch.launcher import formatting
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rank_names import RankNames
from dlaunch.launcher.rendezvous.commit_messages import Commit, RanksByNode, Resume, Save
from dlaunch.launcher.rendezvous.eviction import Evictions
from dlaunch.launcher.rendezvous.messages import Assignment, Halt, Node, Order, RendezvousConfig, Status
from dlaunch.launcher.rendezvous.roles import (
    MASTER_PORTS,
    RolePart,
    RoleShape,
    count_within_names,
    endpoints,
    layout_of,
    parts_by_node,
    place,
    role_keys,
    split_ports,
)
from dlaunch.launcher.rendezvous.roster import assign_node_ranks
from dlaunch.store import net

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
    role: str = ""  # torchrun's
    has_cpu_notice: bool = False

    def node(self) -> Node:
        return Node(self.id, self.host, self.nproc, self.claimed_rank)


@dataclass
class JobState:
    run: str
    epoch: int
    host: str  # whose settings and versions the others are compared with
    settings: dict[str, str] = field(repr=False)
    versions: dict[str, str] = field(repr=False)
    why_cpu: str = field(default="", repr=False)  # that host's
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
    roles: list[RoleShape] = field(default_factory=list)
    role_ports: list[list[int]] = field(default_factory=list)  # each one's master ports
    restarted: dict[str, int] = field(default_factory=dict)  # single ranks in this attempt, by node
    rank_restarts: int = 0  # those of `restarts` that went to single ranks
    node_timeout: float = 0  # once it has been lengthened

    def begin_attempt(
        self, statuses: Sequence[Status], notes: list[str], roles: list[RoleShape]
    ) -> dict[str, bytes]:
        """On these nodes, in this order. Returns each world's endpoints, by their key."""
        nodes = [status.node for status in statuses]
        notes = [*self.evictions.conclude(nodes, [slot.id for slot in self.slots]), *notes]
        placement = place(roles, len(nodes)) or [[node.nproc for node in nodes]]
        totals = map(sum, zip(*placement, strict=True))
        self.slots = [
            NodeSlot(node.id, node.host, nproc, address, node.claimed_rank, node.role, bool(node.why_cpu))
            for node, nproc, address in zip(nodes, totals, reachable_addresses(nodes), strict=True)
        ]
        self.attempt += 1
        # With the epoch in it, a deposed coordinator cannot write into its successor's attempt.
        self.key_prefix = f"{self.run}/{self.attempt}.{self.epoch}"
        self.master_ports = statuses[0].ports[:MASTER_PORTS]
        self.phase, self.halt, self.lost, self.departed, self.notes = "run", None, {}, [], notes
        self.roles, self.restarted = roles, {}
        addresses = [slot.address for slot in self.slots]
        by_role = zip(
            *(split_ports(roles, status.ports) or [status.ports] for status in statuses), strict=True
        )
        found = [endpoints(sizes, addresses, ports) for sizes, ports in zip(placement, by_role, strict=True)]
        self.role_ports = [master_ports for master_ports, _ in found] if roles else []
        keys = [f"{role_keys(role.name)}/{ENDPOINTS_KEY}" for role in roles] or [ENDPOINTS_KEY]
        return {key: text.encode() for key, (_, text) in zip(keys, found, strict=True)}

    def begin_halt(self, halt: Halt) -> None:
        self.phase, self.halt = "halt", halt

    def begin_gather(self, failed: Outcome | None, present: Collection[str]) -> None:
        self.phase, self.outcome = "gather", failed
        self.ended = [self.key_prefix, *self.ended][:_TIMES_FREED]
        self.departed = [slot.id for slot in self.slots if slot.id not in present]

    def finish(self, outcome: Outcome) -> None:
        self.phase, self.outcome = (
            "done",
            dataclasses.replace(outcome, whole_job=True, rank_restarts=self.rank_restarts),
        )

    def choose_nodes(self, candidates: Sequence[Node], config: RendezvousConfig) -> list[Node]:
        """For the next attempt, in the order of their node ranks."""
        previous = self.evictions.previous([slot.id for slot in self.slots])
        return assign_node_ranks(
            self.evictions.eligible(candidates, config.min_nodes), previous, config.max_nodes
        )

    def spend_restart(self, cause: Failure, ran_for: float) -> float:
        """Returns how long to wait first."""
        self.evictions.hear(
            next((slot.node() for slot, ranks in self.ranks() if cause.rank in ranks), None), cause
        )
        self.restarts += 1
        self.quick_failures = self.quick_failures + 1 if ran_for < QUICK_FAILURE else 0
        return backoff(self.quick_failures)

    def spend_rank_restarts(self, node_id: str, count: int) -> None:
        self.restarted[node_id] = self.restarted.get(node_id, 0) + count
        self.restarts, self.rank_restarts = self.restarts + count, self.rank_restarts + count

    @property
    def halts_for_failure(self) -> bool:
        """And not for a stop, or a change of size."""
        return self.phase == "halt" and self.halt is not None and self.halt.after_failure

    @property
    def layout(self) -> list[list[int]]:
        return layout_of([slot.nproc for slot in self.slots])

    @property
    def names(self) -> RankNames:
        return RankNames.of(self._role_parts()[0] if self.slots else ())

    def ranks(self) -> list[tuple[NodeSlot, Sequence[int]]]:
        """By their numbers in the job, which go role by role."""
        if not self.roles:
            return list(zip(self.slots, RanksByNode(self.layout), strict=True))
        numbers, found = itertools.count(), [list[int]() for _ in self.slots]
        for sizes in place(self.roles, len(self.slots)):
            for own, size in zip(found, sizes, strict=True):
                own += itertools.islice(numbers, size)
        return list(zip(self.slots, found, strict=True))

    def nodes_of(self, role: str = "") -> list[str]:
        """Their ids. Without a name: of the main role, or of a job without roles."""
        if not self.roles:
            return [slot.id for slot in self.slots]
        index = next((index for index, each in enumerate(self.roles) if each.name == role), 0)
        sizes = place(self.roles, len(self.slots))[index]
        return [slot.id for slot, size in zip(self.slots, sizes, strict=True) if size]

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
        in_roles = count_within_names([(slot.role, slot.nproc) for slot in self.slots])
        speaker = next((slot for slot in self.slots if slot.has_cpu_notice), None)
        own = zip(self.slots, RanksByNode(self.layout), self._role_parts(), in_roles, strict=True)
        return {
            slot.id: dataclasses.replace(
                first,
                node_rank=index,
                first_rank=ranks.start,
                address=slot.address,
                roles=parts,
                in_role=in_role,
                is_cpu_explained=speaker not in (None, slot),
            )
            for index, (slot, ranks, parts, in_role) in enumerate(own)
        }

    def _role_parts(self) -> list[list[RolePart]]:
        return parts_by_node(self.roles, [slot.address for slot in self.slots], self.role_ports)

    def order(
        self,
        leader: str,
        node_id: str,
        assignment: Assignment | None,
        started: bool,
        join_status: str,
        **for_all: Any,
    ) -> Order:
        """For one node. `started` says that it has been heard from in this attempt."""
        order = functools.partial(
            Order, epoch=self.epoch, leader=leader, run=self.run, attempt=self.attempt, **for_all
        )
        if self.phase == "done":
            return order(kind="done", outcome=self.outcome)
        if self.phase == "gather":
            return order(kind="wait", join_status=join_status, previous=self.outcome)
        if assignment is None:
            text = f"the job runs on {formatting.count(len(self.slots), 'node')}; this one stands by"
            if node_id in self.evictions.left_out:
                text += ", since it was the cause twice running"
            return order(kind="wait", join_status=text)
        if self.phase == "halt":
            return order(kind="halt", halt=self.halt)
        if started:
            return order(kind="run")
        return order(kind="run", assignment=assignment, previous=self.outcome, notes=self.notes)


def backoff(quick_failures: int) -> float:
    """The pause before a restart. It grows while attempts, or one rank, keep failing at once."""
    return min(MAX_BACKOFF, 0.5 * 2.0 ** min(quick_failures - 2, 10)) if quick_failures > 1 else 0


def reachable_addresses(nodes: Sequence[Node]) -> list[str]:
    """Others reach the store's node as they do the store, and so any node that reaches it over loopback."""
    local = [not node.address or net.is_loopback(node.address) for node in nodes]
    others = (node for node, is_local in zip(nodes, local, strict=True) if not is_local)
    remote = min(others, key=lambda node: node.serves_store, default=None)
    return [
        remote.store_address if remote and (is_local or node.serves_store) else node.address
        for node, is_local in zip(nodes, local, strict=True)
    ]
