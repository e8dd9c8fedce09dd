"""The job's decisions: statuses and time in, its state and orders out. No I/O and no clock.

Invariants:
- The driver commits the state, by compare-and-set, before it sends the orders that follow from it.
  A deposed coordinator's commit fails, so an attempt never has two memberships.
- An attempt begins only when every node of the one before has stopped its ranks or is lost.
- With --preflight it begins only on nodes that have just passed their checks: see preflight.py.
- Gathering and halting have deadlines.
- A status costs constant work and one answer; only a change of phase touches every node.
"""

from __future__ import annotations

import dataclasses
import math
import signal
from dataclasses import dataclass, field

from dlaunch.collectives.environment import ENDPOINTS_KEY
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.failure.root_cause import FailureLog
from dlaunch.launcher.rendezvous import failures
from dlaunch.launcher.rendezvous.commit_messages import SOURCES_KEY
from dlaunch.launcher.rendezvous.commit_tracker import CommitTracker
from dlaunch.launcher.rendezvous.messages import (
    FENCE,
    Halt,
    Node,
    Order,
    RendezvousConfig,
    Status,
    VersionMismatch,
)
from dlaunch.launcher.rendezvous.preflight import PreflightRound
from dlaunch.launcher.rendezvous.roster import Roster
from dlaunch.launcher.rendezvous.state import JobState

# Only connection errors so far: the rank that closed its sockets gets this long to say why.
WAIT_FOR_CAUSE = 2.5
# A scheduler signals ranks and agent together, and a rank may die of it before its agent has heard.
SAME_SIGNAL = 0.5
# Nodes that are still on their way get this long to hear of a conflict that ended the job.
TELL_LATECOMERS = 2.0
# Beyond the grace. A node's own deadlines are shorter, so this is for one that fails to keep them.
HALT_MARGIN = 30.0


@dataclass
class Decision:
    """What the driver is to do, in this order."""

    values: dict[str, bytes] = field(default_factory=dict)  # to put under a new attempt's keys
    commit: bool = False
    orders: dict[str, Order] = field(default_factory=dict)


class Coordinator:
    def __init__(
        self, config: RendezvousConfig, me: Node, epoch: int, new_run: str, found: JobState | None, now: float
    ) -> None:
        self._config, self._me = config, me
        self._preflight = PreflightRound(config, epoch)
        self._fresh = JobState(new_run, epoch, me.host, me.settings, me.versions)
        if found and found.phase == "done":
            self._fresh.earlier_run, self._fresh.earlier_outcome = found.run, found.outcome
        elif found:
            self._fresh.earlier_run, self._fresh.earlier_outcome = found.earlier_run, found.earlier_outcome
        if found:  # a job that was killed, or whose last coordinator was, has left its keys
            self._fresh.ended = [found.run]
        inherited = found is not None and found.phase != "done" and found.attempt >= 0
        self._adopt(dataclasses.replace(found, epoch=epoch) if found and inherited else self._fresh, now)
        # A state that none of its nodes answers for was left by a killed job. Until then, others wait.
        self._on_trial_until = now + 2 * config.heartbeat_interval if inherited else None

    def _adopt(self, state: JobState, now: float) -> None:
        self.state = state
        self._roster = Roster()
        self._assignments = state.assignments()
        left = {*state.lost, *state.departed}
        self._busy = self._assignments.keys() - left  # nodes whose ranks may be running
        for slot in state.slots:
            if slot.id in self._busy:
                self._roster.hear(Status(slot.node()), now)
        self._blocked: set[str] = set()  # as their last statuses say
        self._all_blocked = False
        self._failures = FailureLog(state.lost, now)
        self._commits = CommitTracker(self._config, state, self._roster, now)
        self._gone: dict[str, Failure] = {}  # as their starter told
        # The state forgets these with each attempt, but a dead node's last status may arrive later still.
        self._given_up = set(state.lost)
        self._decision = Decision(commit=True)
        # Dicts as ordered sets. Inherited nodes are called until they answer: they do not know of us yet.
        self._to_answer: dict[str, None] = {}
        self._unheard = dict.fromkeys(last.status.node.id for last in self._roster)
        self._on_hold: list[Status] = []
        # Nodes that start together get their assignments as their first answer, and no order to wait.
        self._first_answer = now + self._config.heartbeat_interval / 2
        self._phase_began = self._attempt_began = self._last_join = self._next_announce = now
        self._not_before = now + FENCE if state.lost else now
        self._cause_due: float | None = None
        self._conflict_until = -math.inf

    # Events

    def receive(self, status: Status, now: float) -> None:
        state, node = self.state, status.node
        known = node.id in self._roster
        self._unheard.pop(node.id, None)
        if known and status.serial < self._roster[node.id].status.serial:
            return
        if status.leaving and not (known and status.stop):
            if known and not status.running and state.phase != "done":
                self._lose(node.id, now, status.fault or failures.node_left(node.host))
            return
        if self._on_trial_until is not None:
            if status.run != state.run and node.id not in self._assignments:
                self._on_hold.append(status)
                self._decision.orders[node.id] = Order("wait", state.epoch, self._me.id, state.run, -1)
                return
            self._end_trial(now)
        if state.phase == "done":
            # An unknown node belongs to the next job under this id, unless this one never got going.
            if known or self._conflict_until > now:
                self._roster.hear(status, now)
                self._to_answer[node.id] = None
        elif status.run and status.run == state.earlier_run:
            self._dismiss(node.id, state.earlier_outcome or Outcome())
        elif self._is_stale(status):
            self._dismiss(node.id, state.ending(failures.dropped(node.host)))
        elif conflict := failures.settings_conflict(state, node):
            self._refuse(node.id, conflict, now)
        else:
            self._hear(status, now)

    def receive_mismatch(self, other: VersionMismatch, now: float) -> None:
        self._refuse(other.sender, failures.protocol_conflict(self._me.host, other), now)

    def presume_lost(self, node_id: str, now: float, failure: Failure | None) -> None:
        """The predecessor has been silent for the whole timeout already, or is known to have ended."""
        self._lose(node_id, now, failure)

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
            self._advance(now)
        if self._unheard and now >= self._next_announce:
            self._next_announce = now + self._config.heartbeat_interval / 2
            self._unheard = {node_id: None for node_id in self._unheard if node_id in self._roster}
            self._to_answer.update(self._unheard)
        gathering = self.state.phase == "gather" and self._on_trial_until is None
        if not (gathering and self.state.attempt < 0 and now < self._first_answer) or self._preflight.is_open:
            self._answer(self._roster.join_status(self._config) if gathering and self._to_answer else "")
        decision, self._decision = self._decision, Decision()
        return decision

    def is_finished(self, now: float) -> bool:
        all_told = len(self._roster) + 1 >= self._config.max_nodes
        return self.state.phase == "done" and (all_told or now >= self._conflict_until)

    def deadline(self, now: float) -> float:
        """When `step` is next due, if nothing arrives. A heartbeat is soon enough for the long timeouts."""
        config, silent = self._config, self._roster.longest_silent()
        times = [self._on_trial_until, self._cause_due, self._conflict_until, self._preflight.deadline]
        times += [self._first_answer, self._not_before, self._last_join + config.last_call]
        times += [self._phase_began + config.join_timeout, now + config.heartbeat_interval]
        times += [self._next_announce, silent.heard + config.node_timeout if silent else None]
        return min(time for time in times if time is not None and time > now)

    # Hearing from a node

    def _end_trial(self, now: float) -> None:
        self._on_trial_until = None
        on_hold, self._on_hold = self._on_hold, []
        for status in on_hold:
            self._decision.orders.pop(status.node.id, None)
            self.receive(status, now)

    def _is_stale(self, status: Status) -> bool:
        node_id = status.node.id
        was_given_up = node_id in self._given_up or node_id in self._gone
        unassigned = status.running and node_id not in self._assignments
        return was_given_up or unassigned or status.run not in ("", self.state.run)

    def _hear(self, status: Status, now: float) -> None:
        state, node = self.state, status.node
        if node.id not in self._roster:
            self._last_join = now
        self._roster.hear(status, now)
        self._preflight.hear(status)
        self._to_answer[node.id] = None
        for node_id, failure in status.gone.items():
            self._lose(node_id, now, self._gone.setdefault(node_id, failure))
        # Only now is it certain that the first claimant lives, and was not just restarted.
        for rival in self._roster.later_rivals(node):
            self._refuse(rival.id, failures.rank_conflict(node, rival), now)
        if node.id in self._assignments and status.attempt == state.attempt:
            for failure in status.failures:
                self._failures.add(node.id, failure, now)
            if not status.running:
                self._busy.discard(node.id)
            (self._blocked.add if status.blocked else self._blocked.discard)(node.id)
            had_state = state.stable is not None
            if self._commits.hear(status, now):
                self._decision.commit |= not had_state
                self._answer_all()
        if status.stop and state.phase != "done":
            self._hear_stop(status, status.stop, now)

    def _hear_stop(self, status: Status, stop: Failure, now: float) -> None:
        state, node = self.state, status.node
        assigned = node.id in self._assignments
        spare = state.attempt >= 0 and not assigned
        preempted = self._config.elastic and status.stop_signal in (signal.SIGTERM, signal.SIGHUP)
        leaves_alone = (spare or preempted) and not status.stops_job
        if node.serves_store or not leaves_alone:
            if state.stop is None:
                state.stop, self._decision.commit = failures.with_store(stop) if leaves_alone else stop, True
        elif not assigned or state.phase == "gather":
            self._busy.discard(node.id)
            self._dismiss(node.id, state.ending(stop))
            return
        if state.phase == "run" or (state.halts_for_failure and now - self._phase_began < SAME_SIGNAL):
            self._halt(Halt(status.stop_signal, self._config.grace), now)

    def _refuse(self, node_id: str, conflict: Failure, now: float) -> None:
        """Before the first attempt nobody can tell which side is wrong, so all are told."""
        ends_job = self.state.attempt < 0 and self.state.phase != "done"
        self._dismiss(node_id, Outcome(conflict, whole_job=ends_job))
        if ends_job:
            self._conflict_until = now + TELL_LATECOMERS
            self._finish(Outcome(conflict), now)

    def _dismiss(self, node_id: str, outcome: Outcome) -> None:
        self._release(node_id)
        header = (self.state.epoch, self._me.id, self.state.run, self.state.attempt)
        self._decision.orders[node_id] = Order(
            "done", *header, outcome=outcome, commits=self._commits.order()
        )

    def _lose(self, node_id: str, now: float, failure: Failure | None = None) -> None:
        if node_id in self._busy:
            last = self._roster[node_id]
            failure = failure or failures.node_lost(last.status.node.host, self._config)
            self._busy.discard(node_id)
            self._not_before = max(self._not_before, now + FENCE)
            self.state.lost[node_id] = failure
            self._given_up.add(node_id)
            self._failures.add(node_id, failure, last.heard)
            self._decision.commit = True
        self._release(node_id)

    def _release(self, node_id: str) -> None:
        """Between attempts the state records who went, so that a successor does not wait for them."""
        if self.state.phase == "gather" and node_id in self._assignments and node_id in self._roster:
            self.state.departed.append(node_id)
            self._decision.commit = True
        if node_id in self._roster:
            self._roster.remove(node_id)
            self._preflight.forget(node_id)

    # The phases

    def _advance(self, now: float) -> None:
        while (silent := self._roster.longest_silent()) and now >= silent.heard + self._config.node_timeout:
            self._lose(silent.status.node.id, now)
        if self.state.phase == "run":
            self._watch_attempt(now)
        if self.state.phase == "halt":
            self._watch_halt(now)
        if self.state.phase == "gather":
            self._gather(now)

    def _watch_attempt(self, now: float) -> None:
        config, size = self._config, len(self.state.slots)
        usable = len(self._preflight.healthy if config.preflight else self._roster)
        usable -= sum(node_id in self._roster for node_id in self.state.evictions.left_out)
        if self._failures.failed:
            self._cause_due = self._cause_due or now + WAIT_FOR_CAUSE
            known = self._failures.has_cause
            if known or self._failures.timed_out or now >= self._cause_due or not self._busy:
                halt = Halt(signal.SIGTERM, config.failure_grace, after_failure=True, inquire=not known)
                saving = any(last.status.saving for last in self._roster)
                self._halt(dataclasses.replace(halt, saving=saving), now)
        elif not self._busy:
            self._finish(self.state.ending(None), now)
        elif self._commits.needs_new_attempt or (
            len(self._busy) == size < min(config.max_nodes, usable)
            and now >= self._last_join + config.last_call
            and self._all_answering(now)
        ):
            self._halt(Halt(signal.SIGTERM, config.grace), now)

    def _watch_halt(self, now: float) -> None:
        state, limit = self.state, self._config.grace + HALT_MARGIN
        if now >= self._phase_began + limit:
            for node_id in sorted(self._busy):
                self._lose(
                    node_id, now, failures.never_stopped(self._roster[node_id].status.node.host, limit)
                )
        if self._busy:
            # Blocked ranks may be waiting for one that still saves, so they all go together.
            if self._all_blocked != (self._busy <= self._blocked):
                self._all_blocked = not self._all_blocked
                self._answer_all()
            return
        failed = None
        if state.halts_for_failure and self._failures.failed:
            living = sum(slot.nproc for slot in state.slots if slot.id not in state.lost)
            failed = self._failures.judge(
                state.attempt + 1, living, self._config.max_restarts - state.restarts
            )
            if not ((cause := failed.cause) and cause.retry and state.restarts < self._config.max_restarts):
                self._finish(failed, now)
                return
            backoff = 0 if state.stop else state.spend_restart(cause, self._phase_began - self._attempt_began)
            self._not_before = max(self._not_before, now + backoff)
        state.begin_gather(failed, {last.status.node.id for last in self._roster})
        if leaving := [last.status for last in self._roster if last.status.stop and not state.stop]:
            self._commits.save_best()
        for status in leaving:
            self._dismiss(status.node.id, self._failures.with_cut_short(state.ending(status.stop)))
        self._changed(now)

    def _gather(self, now: float) -> None:
        config, state, here = self._config, self.state, len(self._roster)
        started = config.started_nodes and config.started_nodes - len(self._gone)
        if state.stop:
            self._finish(self._failures.with_cut_short(state.ending(state.stop)), now)
        elif self._gone and started < config.min_nodes:  # nobody is going to start another
            self._finish(state.ending([*self._gone.values()][-1]), now)
        elif here < config.min_nodes:
            self._preflight.close()
            if now >= self._phase_began + config.join_timeout:
                self._finish(
                    state.ending(failures.join_timeout(config, self._roster.join_status(config))), now
                )
        elif self._all_have_come(started, now) and now >= self._not_before and self._all_answering(now):
            self._choose_nodes(started, now)

    def _all_have_come(self, started: int, now: float) -> bool:
        config, here = self._config, len(self._roster)
        # A quick spare must not take the rank of a listed host that is on its way.
        if self.state.attempt < 0 and 0 < len(config.expected_hosts) < config.started_nodes:
            return here >= started or now >= self._last_join + config.node_timeout
        enough = here >= config.max_nodes or 0 < started <= here
        return not self._busy and (enough or now >= self._last_join + config.last_call)

    def _all_answering(self, now: float) -> bool:
        """A node that has missed heartbeats, or whose rank a newcomer claims, may be dead: wait and see."""
        silent = self._roster.longest_silent()
        is_recent = silent is not None and now - silent.heard < 3 * self._config.heartbeat_interval
        return is_recent and not self._roster.contested()

    def _choose_nodes(self, started: int, now: float) -> None:
        state, config = self.state, self._config
        if not config.preflight:
            self._begin_attempt(state.choose_nodes([last.status.node for last in self._roster], config), now)
            return
        if self._preflight.open_if_due(now):
            self._answer_all()
        chosen = self._preflight.decide(state, self._roster, started, now)
        if isinstance(chosen, Failure):
            self._finish(state.ending(chosen), now)
        elif chosen:
            self._begin_attempt(chosen, now)

    def _begin_attempt(self, nodes: list[Node], now: float) -> None:
        if isinstance(planned := self._commits.plan_attempt(), Failure):
            self._finish(self.state.ending(planned), now)
            return
        notes = [*self._preflight.conclude(), *failures.version_warnings(nodes), *planned[0]]
        endpoints = self.state.begin_attempt([self._roster[node.id].status for node in nodes], notes)
        self._decision.values = {ENDPOINTS_KEY: endpoints.encode(), SOURCES_KEY: planned[1]}
        self._assignments = self.state.assignments()
        self._busy, self._failures = set(self._assignments), FailureLog({}, now)
        self._blocked, self._all_blocked = set(), False
        self._attempt_began, self._last_join = now, -math.inf  # a restart does not repeat this last call
        self._changed(now)

    def _halt(self, halt: Halt, now: float) -> None:
        self.state.begin_halt(halt)
        self._changed(now)

    def _finish(self, outcome: Outcome, now: float) -> None:
        self._commits.save_best()
        self.state.finish(outcome)
        self._changed(now)

    def _changed(self, now: float) -> None:
        self._phase_began, self._cause_due, self._decision.commit = now, None, True
        self._answer_all()

    # Answers

    def _answer_all(self) -> None:
        self._to_answer.update((last.status.node.id, None) for last in self._roster)

    def _answer(self, join_status: str) -> None:
        state, due, self._to_answer = self.state, self._to_answer, {}
        commits = self._commits.order()
        for node_id in filter(self._roster.__contains__, due):
            status = self._roster[node_id].status
            started = status.attempt == state.attempt
            order = state.order(self._me.id, node_id, self._assignments.get(node_id), started, join_status)
            if self._config.preflight and order.kind == "wait":
                order = self._preflight.amend(order, state, status)
            if order.kind == "halt" and self._all_blocked:
                order = dataclasses.replace(order, all_blocked=True)
            self._decision.orders.setdefault(
                node_id, dataclasses.replace(order, commits=commits) if commits else order
            )
