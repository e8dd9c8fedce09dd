"""The coordinator's side of --preflight: who is asked to check, and who may run ranks. No I/O.

When an attempt could begin, a round opens instead, in which every node checks itself, spares too.
A node that fails stays in the job without ranks, so it goes on serving the store, shares the job's
exit status, and has another chance in the next round.

Invariants:
- Only nodes that passed in the open round run ranks. A round serves one attempt.
- Nothing here is committed: a successor opens a round of its own.
"""

from __future__ import annotations

import dataclasses
import math

from dlaunch.launcher import formatting
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rendezvous import failures
from dlaunch.launcher.rendezvous.messages import Node, Order, RendezvousConfig, Status
from dlaunch.launcher.rendezvous.roster import Roster, natural
from dlaunch.launcher.rendezvous.state import JobState

_NAMED = 4


class PreflightRound:
    def __init__(self, config: RendezvousConfig, epoch: int) -> None:
        self._config = config
        # A node that joins a running job checks itself at once, so that a bad one interrupts nobody.
        self._on_joining = self._round = [epoch, 0]
        self.healthy: set[str] = set()  # by their latest checks, however old
        self.close()

    def close(self) -> None:
        self.is_open = False
        self.deadline = self._short_since = self._stale_at = math.inf
        self._passed: set[str] = set()
        self._failed: dict[str, Failure] = {}
        self._chosen: list[Node] | None = None  # kept, so that a pass costs constant work
        self._awaited: set[str] = set()
        self._roster_size = 0

    def hear(self, status: Status) -> None:
        node_id = status.node.id
        if status.preflight_round and not status.preflight_failure:
            self.healthy.add(node_id)
        else:
            self.healthy.discard(node_id)
        if not self.is_open or status.preflight_round != self._round:
            return
        if status.preflight_failure is None:
            self._passed.add(node_id)
            self._awaited.discard(node_id)
        elif node_id not in self._failed:
            self._failed[node_id], self._chosen = status.preflight_failure, None

    def forget(self, node_id: str) -> None:
        self.healthy.discard(node_id)
        self._passed.discard(node_id)
        self._failed.pop(node_id, None)
        self._chosen = None

    def open_if_due(self, now: float) -> bool:
        """Passes go stale while the job waits for a spare, or for a silent node."""
        if self.is_open and (now < self._stale_at or len(self._passed) < self._config.min_nodes):
            return False
        short_since = self._short_since
        self.close()
        self.is_open, self._round = True, [self._round[0], self._round[1] + 1]
        self._stale_at, self._short_since = now + 3 * self._config.preflight_timeout, short_since
        return True

    def decide(
        self, state: JobState, roster: Roster, started: int, now: float
    ) -> list[Node] | Failure | None:
        """The nodes of the attempt, or why the job must stop, or None while it is too early to say."""
        config = self._config
        if self._chosen is None or len(roster) != self._roster_size:
            candidates = [each.status.node for each in roster if each.status.node.id not in self._failed]
            self._chosen = state.choose_nodes(candidates, config)
            self._awaited = {node.id for node in self._chosen} - self._passed
            self._roster_size = len(roster)
        if self._failed and len(self._chosen) < config.max_nodes:
            self._short_since = min(self._short_since, now)
            self.deadline = self._short_since + self._patience(state, len(roster), started)
            if now < self.deadline:
                return None
        # Even when the job is doomed: the verdict then names every bad node, not just the quickest.
        if self._awaited:
            return None
        if len(self._chosen) < config.min_nodes:
            return failures.too_few_passed(self._failures(), len(self._chosen), config)
        return self._chosen

    def conclude(self) -> list[str]:
        """Close the round. Returns what the attempt's nodes are to say of it."""
        failed = self._failures()
        self.close()
        notes = [failures.stays_out(failure) for failure in failed[:_NAMED]]
        if rest := [str(failure.host) for failure in failed[_NAMED:]]:
            notes.append(f"warning: also out after the preflight: {formatting.some(rest)}")
        return notes

    def amend(self, order: Order, state: JobState, status: Status) -> Order:
        """Add to an order to wait what its node is to check, and why it waits."""
        if state.phase != "gather":
            if status.preflight_failure:
                text, notes = "this node failed its preflight", [failures.stays_out(status.preflight_failure)]
                return dataclasses.replace(order, join_status=text, notes=notes)
            return (
                order
                if status.preflight_round
                else dataclasses.replace(order, preflight_round=self._on_joining)
            )
        if not self.is_open:
            return order
        text = order.join_status
        if self._awaited or self._chosen is None:
            text = "the preflight checks are running"
        if self._failed and not self._awaited and self.deadline < math.inf:
            text = f"{next(iter(self._failed.values())).host} failed its preflight; a spare may still join"
        return dataclasses.replace(order, join_status=text, preflight_round=self._round)

    def _patience(self, state: JobState, here: int, started: int) -> float:
        """How long to wait for a node to replace one that failed."""
        config = self._config
        if 0 < started <= here:
            return 0.0
        on_its_way = started and state.attempt < 0
        return max(config.last_call, config.node_timeout) if on_its_way else config.last_call

    def _failures(self) -> list[Failure]:
        return sorted(self._failed.values(), key=lambda failure: natural(str(failure.host)))
