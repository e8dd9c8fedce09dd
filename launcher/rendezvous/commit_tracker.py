"""The coordinator's side of commits: which is stable, which to save, and which to resume from. No I/O.

Invariants:
- A commit is stable once every node has secured it. Until the next one is, no node lets go of it.
- All ranks resume from one commit, which is whole. If one was stable and none is whole now, the job fails.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from dlaunch.launcher import codec, formatting
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rendezvous import pace
from dlaunch.launcher.rendezvous.commit_inventory import Inventory
from dlaunch.launcher.rendezvous.commit_messages import (
    CommitOrder,
    CommitStatus,
    Secured,
)
from dlaunch.launcher.rendezvous.messages import RendezvousConfig, Status
from dlaunch.launcher.rendezvous.roster import Roster
from dlaunch.launcher.rendezvous.state import JobState, reachable_addresses
from dlaunch.store.address import join_host_port

_NO_COMMITS = CommitStatus()


class CommitTracker:
    """A status costs constant work, unless it makes a commit stable."""

    def __init__(self, config: RendezvousConfig, state: JobState, roster: Roster, now: float) -> None:
        self._config, self._state, self._roster, self._saved_at = config, state, roster, now
        self._follow_attempt()

    def _follow_attempt(self) -> None:
        resume = self._state.resume
        oldest_kept = (resume.fallback or resume.commit).serial if resume else 0
        self._order = CommitOrder(self._state.attempt, oldest_kept)
        self._secured: dict[str, Secured] = {}
        self._nodes = set(self._state.nodes_of())  # only the main role has a State
        self._serials: Counter[int] = Counter()
        self._saving: set[str] = set()
        self._is_used = self._has_paused = self._is_outdated = False

    def plan_attempt(self) -> tuple[list[str], dict[str, bytes]] | Failure:
        """Choose the commit to resume from. Returns notes and its `Sources`, or why there is none."""
        state, inventory = self._state, self._take_inventory()
        if isinstance(notes := inventory.explain(state.stable, self._config.state_dir), Failure):
            return notes
        state.resume, sources = inventory.resume() or (None, {})
        state.stable = state.resume.commit if state.resume else None
        state.first_serial = max(state.first_serial, inventory.last_serial + 1)
        return notes, {key: codec.dumps(page) for key, page in sources.items()}

    def hear(self, status: Status, now: float) -> bool:
        """From a node of the attempt. True if that changes the order, so that all nodes must hear it."""
        if self._order.attempt != self._state.attempt:
            self._follow_attempt()
        before, commits = self._order, status.commits or _NO_COMMITS
        (self._saving.add if commits.is_saving else self._saving.discard)(status.node.id)
        self._state.damaged += [name for name in commits.damaged if name not in self._state.damaged]
        self._is_outdated |= commits.outdated == self._state.attempt
        if status.restart == self._state.attempt and not self._order.pause:
            self._order = replace(self._order, pause=True)
        one_has_ended = any(failure.has_failed or not failure.offset for failure in status.failures)
        if (one_has_ended or (not status.running and status.node.id in self._nodes)) and not self._order.over:
            self._order = replace(self._order, over=True)
        if commits.attempt == self._state.attempt:
            self._is_used = True
            if commits.secured:
                step_rate = status.steps.ledger.tally.rate if status.steps else 0
                self._hear_secured(status.node.id, commits.secured, step_rate, now)
        return self._is_used and self._order is not before and self._order != before

    def _hear_secured(self, node_id: str, secured: Secured, step_rate: float, now: float) -> None:
        before, self._secured[node_id] = self._secured.get(node_id), secured
        self._serials[secured.commit.serial] += 1
        if before:
            self._serials[before.commit.serial] -= 1
            if not self._serials[before.commit.serial]:
                del self._serials[before.commit.serial]
        if len(self._secured) < len(self._nodes) or (serial := min(self._serials)) <= self._order.stable:
            return
        at = [each for each in self._secured.values() if each.commit.serial == serial]
        if len(steps := {each.commit.step for each in at}) > 1:
            self._order = replace(self._order, refusal=different_steps(steps))
            return
        # A node is ahead only if our predecessor told it of this commit, and all must hear the same interval.
        told = [each.commit.interval for each in self._secured.values() if each.commit.serial > serial]
        least = math.ceil(step_rate * pace.round_seconds(len(self._nodes)))
        interval = max(told or [least, *(each.proposed_interval for each in at)])
        self._order, self._has_paused = (
            replace(self._order, stable=serial, interval=interval),
            any(e.paused for e in at),
        )
        self._state.stable = at[0].commit
        if self._config.state_dir and now >= self._saved_at + self._config.state_every and not self._saving:
            self._state.save, self._saved_at = self._take_inventory().save(at[0].commit), now

    @property
    def needs_new_attempt(self) -> bool:
        """For `dlaunch restart`, or since the commit to resume from has proved damaged or not the last."""
        order, resume = self._order, self._state.resume
        if order.attempt != self._state.attempt:
            return False
        is_at_rest = self._has_paused or order.over or not self._is_used
        is_damaged = resume is not None and resume.commit.name in self._state.damaged
        return (order.pause and is_at_rest) or is_damaged or self._is_outdated

    def save_best(self) -> None:
        """The job is ending, or a node is leaving it."""
        if self._config.state_dir:
            self._state.save = self._take_inventory().save()

    def order(self) -> CommitOrder | None:
        if self._order.attempt != self._state.attempt:
            self._follow_attempt()
        in_use = self._is_used or self._order.stable or self._state.save
        return replace(self._order, save=self._state.save) if in_use else None

    def _take_inventory(self) -> Inventory:
        statuses = [last.status for last in self._roster]
        addresses = reachable_addresses([status.node for status in statuses])
        holders = [
            (join_host_port(address, status.commits.port), status.commits)
            for address, status in zip(addresses, statuses, strict=True)
            if status.commits
        ]
        return Inventory(holders, self._state.damaged)


def different_steps(steps: Iterable[int]) -> str:
    return (
        f"the ranks have committed after different steps ({formatting.ranges(steps)}); all must do so alike"
    )
