"""The job's decisions: statuses and time in, its state and orders out. No I/O and no clock.

This file decides which run of the job goes on, and which nodes belong to it. phases.py does the rest.

The driver commits the state, by compare-and-set, before it sends the orders that follow from it.
A deposed coordinator's commit fails, so an attempt never has two memberships.
"""

from __future__ import annotations

import dataclasses
import math

from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.rendezvous import failures
from dlaunch.launcher.rendezvous.messages import Node, Order, RendezvousConfig, Status, VersionMismatch
from dlaunch.launcher.rendezvous.phases import Decision, Phases
from dlaunch.launcher.rendezvous.state import JobState

# Nodes that are still on their way get this long to hear of a conflict that ended the job.
TELL_LATECOMERS = 2.0


class Coordinator:
    def __init__(
        self, config: RendezvousConfig, me: Node, epoch: int, new_run: str, found: JobState | None, now: float
    ) -> None:
        self._config, self._me = config, me
        self._fresh = JobState(new_run, epoch, me.host, me.settings, me.versions, me.why_cpu.get("", ""))
        if found and found.phase == "done":
            self._fresh.earlier_run, self._fresh.earlier_outcome = found.run, found.outcome
        elif found:
            self._fresh.earlier_run, self._fresh.earlier_outcome = found.earlier_run, found.earlier_outcome
        if found:  # a job that was killed, or whose last coordinator was, has left its keys
            self._fresh.ended = [found.run]
        inherited = found is not None and found.phase != "done" and found.attempt >= 0
        self._adopt(dataclasses.replace(found, epoch=epoch) if found and inherited else self._fresh, now)
        # A state that none of its nodes answers for was left by a killed job. Until then, others wait.
        self._on_trial_until = now + 2 * self._phases.heartbeat_interval if inherited else None

    def _adopt(self, state: JobState, now: float) -> None:
        self.state = state
        self._phases = Phases(self._config, self._me.id, state, now)
        self._roster = self._phases.roster
        # An ordered set. Inherited nodes are called until they answer: they do not know of us yet.
        self._unheard = dict.fromkeys(last.status.node.id for last in self._roster)
        self._on_hold: list[Status] = []
        self._next_announce = now
        self._conflict_until = -math.inf

    @property
    def size(self) -> int:
        return len(self._roster)

    # Events

    def receive(self, status: Status, now: float) -> None:
        state, node = self.state, status.node
        known = node.id in self._roster
        self._unheard.pop(node.id, None)
        if known and status.serial < self._roster[node.id].status.serial:
            return
        if status.leaving and not (known and status.stop):
            if known and not status.running and state.phase != "done":
                self._phases.lose(node.id, now, status.fault or failures.node_left(node.host))
            return
        if self._on_trial_until is not None:
            if status.run != state.run and node.id not in self._phases.assignments:
                self._on_hold.append(status)
                self._phases.decision.orders[node.id] = Order("wait", state.epoch, self._me.id, state.run, -1)
                return
            self._end_trial(now)
        if state.phase == "done":
            # An unknown node belongs to the next job under this id, unless this one never got going.
            if known or self._conflict_until > now:
                self._roster.hear(status, now)
                self._phases.to_answer[node.id] = None
        elif status.run and status.run == state.earlier_run:
            self._phases.dismiss(node.id, state.earlier_outcome or Outcome())
        elif self._is_stale(status):
            self._phases.dismiss(node.id, state.ending(failures.dropped(node.host)))
        elif conflict := failures.settings_conflict(state, node):
            self._refuse(node.id, conflict, now)
        else:
            self._admit(status, now)

    def receive_mismatch(self, other: VersionMismatch, now: float) -> None:
        self._refuse(other.sender, failures.protocol_conflict(self._me.host, other), now)

    def presume_lost(self, node_id: str, now: float, failure: Failure | None) -> None:
        """The predecessor has been silent for the whole timeout already, or is known to have ended."""
        self._phases.lose(node_id, now, failure)

    def resign(self) -> dict[str, Order]:
        """Orders that send everyone to find or elect a successor."""
        order = Order("elect", self.state.epoch, self._me.id, self.state.run, self.state.attempt)
        return {status.node.id: order for status in [*(last.status for last in self._roster), *self._on_hold]}

    def step(self, now: float) -> Decision:
        """Decide on all that was received, and on the time."""
        if self._on_trial_until is not None and now >= self._on_trial_until:
            on_hold = self._on_hold
            self._adopt(self._fresh, now)
            self._on_hold = on_hold
            self._end_trial(now)
        if self._on_trial_until is None:
            self._phases.advance(now)
        if self._unheard and now >= self._next_announce:
            self._next_announce = now + self._phases.heartbeat_interval / 2
            self._unheard = {node_id: None for node_id in self._unheard if node_id in self._roster}
            self._phases.to_answer.update(self._unheard)
        return self._phases.take_decision(now, on_trial=self._on_trial_until is not None)

    def is_finished(self, now: float) -> bool:
        all_told = len(self._roster) + 1 >= self._config.max_nodes
        return self.state.phase == "done" and (all_told or now >= self._conflict_until)

    def deadline(self, now: float) -> float:
        """When `step` is next due, if nothing arrives. A heartbeat is soon enough for the long timeouts."""
        times = [self._on_trial_until, self._conflict_until, self._next_announce, *self._phases.deadlines()]
        return min(time for time in [*times, now + self._config.heartbeat_interval] if time and time > now)

    # Hearing from a node

    def _end_trial(self, now: float) -> None:
        self._on_trial_until = None
        on_hold, self._on_hold = self._on_hold, []
        for status in on_hold:
            self._phases.decision.orders.pop(status.node.id, None)
            self.receive(status, now)

    def _is_stale(self, status: Status) -> bool:
        node_id = status.node.id
        was_given_up = self._phases.has_given_up(node_id)
        unassigned = status.running and node_id not in self._phases.assignments
        return was_given_up or unassigned or status.run not in ("", self.state.run)

    def _admit(self, status: Status, now: float) -> None:
        self._phases.hear(status, now)
        # Only now is it certain that the first claimant lives, and was not just restarted.
        for rival in self._roster.later_rivals(status.node) if status.node.id in self._roster else ():
            self._refuse(rival.id, failures.rank_conflict(status.node, rival), now)

    def _refuse(self, node_id: str, conflict: Failure, now: float) -> None:
        """Before the first attempt nobody can tell which side is wrong, so all are told."""
        ends_job = self.state.attempt < 0 and self.state.phase != "done"
        self._phases.dismiss(node_id, Outcome(conflict, whole_job=ends_job))
        if ends_job:
            self._conflict_until = now + TELL_LATECOMERS
            self._phases.finish(Outcome(conflict), now)
