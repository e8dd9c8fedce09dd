"""One run of a job, through the phases of state.py, among the nodes that the coordinator has admitted.

Invariants:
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

from dlaunch.launcher.failure import root_cause
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.failure.root_cause import FailureLog
from dlaunch.launcher.rendezvous import differences, failures, pace
from dlaunch.launcher.rendezvous.commit_tracker import CommitTracker
from dlaunch.launcher.rendezvous.messages import (
    ADVICE_DELAY,
    FENCE,
    Halt,
    Node,
    Order,
    RendezvousConfig,
    Status,
)
from dlaunch.launcher.rendezvous.preflight import PreflightRound
from dlaunch.launcher.rendezvous.role_tracker import RoleTracker, device_conflict
from dlaunch.launcher.rendezvous.roles import RoleStatus
from dlaunch.launcher.rendezvous.roster import Roster
from dlaunch.launcher.rendezvous.state import JobState
from dlaunch.launcher.rendezvous.store_freeze import StoreFreeze
from dlaunch.launcher.steps.ledger import StepTotals

# Only connection errors so far: the rank that closed its sockets gets this long to say why.
WAIT_FOR_CAUSE = 2.5
# A scheduler signals ranks and agent together, and a rank may die of it before its agent has heard.
SAME_SIGNAL = 0.5
# Beyond the grace. A node's own deadlines are shorter, so this is for one that fails to keep them.
HALT_MARGIN = 30.0


@dataclass
class Decision:
    """What the driver is to do, in this order."""

    values: dict[str, bytes] = field(default_factory=dict)  # to put under a new attempt's keys
    commit: bool = False
    orders: dict[str, Order] = field(default_factory=dict)


class Phases:
    def __init__(self, config: RendezvousConfig, leader: str, state: JobState, now: float) -> None:
        self._given, self._leader, self.state = config, leader, state
        self._config = pace.paced(config, config.min_nodes, state.node_timeout)
        self.roster = Roster()
        self.assignments = state.assignments()
        left = {*state.lost, *state.departed}
        self._busy = self.assignments.keys() - left  # nodes whose ranks may be running
        for slot in state.slots:
            if slot.id in self._busy:
                self.roster.hear(Status(slot.node()), now)
        self._blocked: set[str] = set()  # as their last statuses say
        self._all_blocked = False
        self._failures = FailureLog(state.lost, now)
        self._commits = CommitTracker(config, state, self.roster, now)
        self._roles = RoleTracker(config, state)
        self._preflight = PreflightRound(config, state.epoch)
        self._freeze = StoreFreeze()
        self._steps = StepTotals()
        self._gone: dict[str, Failure] = {}  # as their starter told
        self._gone_for_good: set[str] = set()
        # The state forgets these with each attempt, but a dead node's last status may arrive later still.
        self._given_up = set(state.lost)
        self.decision = Decision(commit=True)
        self.to_answer: dict[str, None] = {}  # an ordered set
        # Nodes that start together get their assignments as their first answer, and no order to wait.
        self._first_answer = now + self.heartbeat_interval / 2
        self._phase_began = self._attempt_began = self._last_join = now
        self._not_before = now + FENCE if state.lost else now
        self._cause_due: float | None = None
        self._prompted_at = -math.inf  # when a halt last waited for a debugger

    @property
    def heartbeat_interval(self) -> float:
        return self._config.heartbeat_interval

    def deadlines(self) -> list[float | None]:
        config, silent = self._config, self.roster.longest_silent()
        times = [self._cause_due, self._preflight.deadline, self._first_answer, self._not_before]
        times += [self._last_join + config.last_call, self._phase_began + config.join_timeout]
        return [*times, silent.heard + config.node_timeout if silent else None]

    # Nodes

    def has_given_up(self, node_id: str) -> bool:
        return node_id in self._given_up or node_id in self._gone

    def hear(self, status: Status, now: float) -> None:
        state, node = self.state, status.node
        if is_new := node.id not in self.roster:
            self._last_join = now
            self._keep_pace(len(self.roster) + 1, node.failover_seconds)
        self.roster.hear(status, now)
        self._preflight.hear(status)
        self._freeze.hear(status, now, self.heartbeat_interval)
        self._steps.hear(status.steps, now)
        # Of thousands that start together, most get their assignments before a second status needs an answer.
        if not (is_new and state.attempt < 0 and not pace.is_small(self._config.min_nodes)):
            self.to_answer[node.id] = None
        for node_id, failure in status.gone.items():
            self.lose(node_id, now, self._gone.setdefault(node_id, failure))
        self._gone_for_good |= status.gone.keys() - status.replaced
        if node.id in self.assignments and status.attempt == state.attempt:
            for failure in status.failures:
                self._failures.add(node.id, failure, now)
            if status.roles:
                self._hear_roles(node.id, status.roles, now)
            if not status.running:
                self._busy.discard(node.id)
            (self._blocked.add if status.blocked else self._blocked.discard)(node.id)
            self._prompted_at = now if status.at_prompt else self._prompted_at
            had_state = state.stable is not None
            if self._commits.hear(status, now):
                self.decision.commit |= not had_state
                self.answer_all()
        if status.stop and state.phase != "done":
            self._hear_stop(status, status.stop, now)

    def _keep_pace(self, nodes: int, at_least: float) -> None:
        self._config = config = pace.paced(self._config, nodes, at_least)
        if config.node_timeout > max(self._given.node_timeout, self.state.node_timeout):
            self.state.node_timeout, self.decision.commit = config.node_timeout, True

    def _hear_roles(self, node_id: str, status: RoleStatus, now: float) -> None:
        restarts, were_listening = self.state.restarts, self._roles.all_listening
        for failure in self._roles.hear(node_id, status):
            self._failures.add(node_id, failure, now)
        self.decision.commit |= self.state.restarts > restarts
        if self._roles.all_listening and not were_listening:
            self.answer_all()

    def _hear_stop(self, status: Status, stop: Failure, now: float) -> None:
        state, node = self.state, status.node
        assigned = node.id in self.assignments
        spare = state.attempt >= 0 and not assigned
        preempted = self._config.elastic and status.stop_signal in (signal.SIGTERM, signal.SIGHUP)
        leaves_alone = (spare or preempted) and not status.stops_job
        if node.serves_store or not leaves_alone:
            if state.stop is None:
                state.stop, self.decision.commit = failures.with_store(stop) if leaves_alone else stop, True
        elif not assigned or state.phase == "gather":
            self._busy.discard(node.id)
            self.dismiss(node.id, state.ending(stop))
            return
        if state.phase == "run" or (state.halts_for_failure and now - self._phase_began < SAME_SIGNAL):
            self._halt(Halt(status.stop_signal, self._config.grace), now)

    def dismiss(self, node_id: str, outcome: Outcome) -> None:
        self._release(node_id)
        header = (self.state.epoch, self._leader, self.state.run, self.state.attempt)
        self.decision.orders[node_id] = Order("done", *header, outcome=outcome, commits=self._commits.order())

    def lose(self, node_id: str, now: float, failure: Failure | None = None) -> None:
        if node_id in self.assignments and node_id in self.roster:
            self._freeze.lose(self.roster[node_id].heard, now)
        if node_id in self._busy:
            last = self.roster[node_id]
            failure = failure or failures.node_lost(last.status.node.host, self._config)
            self._busy.discard(node_id)
            self._not_before = max(self._not_before, now + FENCE)
            self.state.lost[node_id] = failure
            self._given_up.add(node_id)
            self._failures.add(node_id, failure, last.heard)
            self.decision.commit = True
        self._release(node_id)

    def _release(self, node_id: str) -> None:
        """Between attempts the state records who went, so that a successor does not wait for them."""
        if self.state.phase == "gather" and node_id in self.assignments and node_id in self.roster:
            self.state.departed.append(node_id)
            self.decision.commit = True
        if node_id in self.roster:
            self.roster.remove(node_id)
            self._preflight.forget(node_id)

    # The phases

    def advance(self, now: float) -> None:
        while (silent := self.roster.longest_silent()) and now >= silent.heard + self._config.node_timeout:
            self.lose(silent.status.node.id, now)
        if self.state.phase != "done" and not self._busy and (freeze := self._freeze.cause()):
            self.finish(self._failures.with_cut_short(self.state.ending(self.state.stop or freeze)), now)
        if self.state.phase == "run":
            self._watch_attempt(now)
        if self.state.phase == "halt":
            self._watch_halt(now)
        if self.state.phase == "gather":
            self._gather(now)

    def _watch_attempt(self, now: float) -> None:
        config, size = self._config, len(self.state.slots)
        usable = len(self._preflight.healthy if config.preflight else self.roster)
        usable -= sum(node_id in self.roster for node_id in self.state.evictions.left_out)
        if self._roles.all_done:  # whatever becomes of the services now, as when they lose their clients
            self._halt(Halt(signal.SIGTERM, config.grace, completes=True), now)
        elif self._failures.failed:
            self._cause_due = self._cause_due or now + WAIT_FOR_CAUSE
            known = self._failures.has_cause
            if known or self._failures.timed_out or now >= self._cause_due or not self._busy:
                halt = Halt(signal.SIGTERM, config.failure_grace, after_failure=True, inquire=not known)
                saving = any(last.status.saving for last in self.roster)
                self._halt(dataclasses.replace(halt, saving=saving), now)
        elif not self._busy:
            self.finish(self.state.ending(None), now)
        elif self._commits.needs_new_attempt or (
            len(self._busy) == size < min(config.max_nodes, usable)
            and now >= self._last_join + config.last_call
            and self._all_answering(now)
        ):
            self._halt(Halt(signal.SIGTERM, config.grace), now)

    def _watch_halt(self, now: float) -> None:
        state, slower = self.state, self._config.node_timeout - self._given.node_timeout
        limit = self._config.grace + HALT_MARGIN + slower
        if now >= max(self._phase_began, self._prompted_at) + limit:
            for node_id in sorted(self._busy):
                self.lose(node_id, now, failures.never_stopped(self.roster[node_id].status.node.host, limit))
        if self._busy:
            # Blocked ranks may be waiting for one that still saves, so they all go together.
            if self._all_blocked != (self._busy <= self._blocked):
                self._all_blocked = not self._all_blocked
                self.answer_all()
            return
        if state.halt and state.halt.completes:
            self.finish(state.ending(None), now)
            return
        failed = None
        if state.halts_for_failure and self._failures.failed:
            living = sum(slot.nproc for slot in state.slots if slot.id not in state.lost)
            failed = self._failures.judge(state.attempt + 1, living)
            if not ((cause := failed.cause) and cause.retry and state.restarts < self._config.max_restarts):
                self.finish(failed, now)
                return
            backoff = 0 if state.stop else state.spend_restart(cause, self._phase_began - self._attempt_began)
            self._not_before = max(self._not_before, now + backoff)
        state.begin_gather(failed, {last.status.node.id for last in self.roster})
        if leaving := [last.status for last in self.roster if last.status.stop and not state.stop]:
            self._commits.save_best()
        for status in leaving:
            self.dismiss(status.node.id, self._failures.with_cut_short(state.ending(status.stop)))
        self._changed(now)

    def _gather(self, now: float) -> None:
        config, state, here = self._config, self.state, len(self.roster)
        started = config.started_nodes and config.started_nodes - len(self._gone_for_good)
        if state.stop:
            self.finish(self._failures.with_cut_short(state.ending(state.stop)), now)
        elif self._gone and started < config.min_nodes:  # nobody is going to start another
            self.finish(state.ending([*self._gone.values()][-1]), now)
        elif here < config.min_nodes:
            self._preflight.close()
            if now >= self._phase_began + config.join_timeout:
                timeout = failures.join_timeout(config, self._join_status(math.inf))
                self.finish(state.ending([timeout, *self._gone.values()][-1]), now)
        elif self._all_have_come(started, now) and now >= self._not_before and self._all_answering(now):
            self._choose_nodes(started, now)

    def _all_have_come(self, started: int, now: float) -> bool:
        config, here = self._config, len(self.roster)
        # A quick spare must not take the rank of a listed host that is on its way.
        if self.state.attempt < 0 and 0 < len(config.expected_hosts) < config.started_nodes:
            return here >= started or now >= self._last_join + config.node_timeout
        enough = here >= config.max_nodes or 0 < started <= here
        return not self._busy and (enough or now >= self._last_join + config.last_call)

    def _all_answering(self, now: float) -> bool:
        """A node that has missed heartbeats, or whose rank a newcomer claims, may be dead: wait and see."""
        silent = self.roster.longest_silent()
        is_recent = silent is not None and now - silent.heard < 3 * self._config.heartbeat_interval
        return is_recent and not self.roster.contested()

    def _choose_nodes(self, started: int, now: float) -> None:
        state, config = self.state, self._config
        if not config.preflight:
            self._begin_attempt(state.choose_nodes([last.status.node for last in self.roster], config), now)
            return
        if self._preflight.open_if_due(now):
            self.answer_all()
        chosen = self._preflight.decide(state, self.roster, started, now)
        if isinstance(chosen, Failure):
            self.finish(state.ending(chosen), now)
        elif chosen:
            self._begin_attempt(chosen, now)

    def _begin_attempt(self, nodes: list[Node], now: float) -> None:
        if isinstance(
            planned := device_conflict(self._config, nodes) or self._commits.plan_attempt(), Failure
        ):
            self.finish(self.state.ending(planned), now)
            return
        notes = [*self._preflight.conclude(), *differences.warnings(nodes), *planned[0]]
        statuses = [self.roster[node.id].status for node in nodes]
        endpoints = self.state.begin_attempt(statuses, notes, self._config.roles)
        self.decision.values = {**endpoints, **planned[1]}
        self._roles = RoleTracker(self._config, self.state)
        self.assignments = self.state.assignments()
        self._busy, self._failures = set(self.assignments), FailureLog({}, now)
        self._blocked, self._all_blocked = set(), False
        self._attempt_began, self._last_join = now, -math.inf  # a restart does not repeat this last call
        self._changed(now)

    def _halt(self, halt: Halt, now: float) -> None:
        self.state.begin_halt(halt)
        self._changed(now)

    def finish(self, outcome: Outcome, now: float) -> None:
        self._commits.save_best()
        restarts_left = self._config.max_restarts - self.state.restarts
        progress = self._steps.final(now, self.state.attempt, succeeded=outcome.cause is None)
        outcome = dataclasses.replace(outcome, progress=progress)
        self.state.finish(root_cause.with_restarts_left(outcome, restarts_left))
        self._changed(now)

    def _changed(self, now: float) -> None:
        self._phase_began, self._cause_due, self.decision.commit = now, None, True
        self.answer_all()

    # Answers

    def answer_all(self) -> None:
        self.to_answer.update((last.status.node.id, None) for last in self.roster)

    def take_decision(self, now: float, *, on_trial: bool) -> Decision:
        gathering = self.state.phase == "gather" and not on_trial
        if not (gathering and self.state.attempt < 0 and now < self._first_answer) or self._preflight.is_open:
            self._answer(self._join_status(now) if gathering and self.to_answer else "", now)
        decision, self.decision = self.decision, Decision()
        return decision

    def _join_status(self, now: float) -> str:
        status, lacks_nodes = self.roster.join_status(self._config), len(self.roster) < self._config.min_nodes
        if lacks_nodes and self.state.attempt < 0 and now >= self._phase_began + ADVICE_DELAY:
            return f"{status}\n{self.roster.advice()}".rstrip()
        return status

    def _answer(self, join_status: str, now: float) -> None:
        state, due, self.to_answer = self.state, self.to_answer, {}
        commits, steps = self._commits.order(), self._steps.news(now)
        for_all = {"commits": commits, "steps": steps, "node_timeout": state.node_timeout}
        for node_id in filter(self.roster.__contains__, due):
            status = self.roster[node_id].status
            started = status.attempt == state.attempt
            order = state.order(
                self._leader, node_id, self.assignments.get(node_id), started, join_status, **for_all
            )
            if self._config.preflight and order.kind == "wait":
                order = self._preflight.amend(order, state, status)
            if order.kind == "halt" and status.at_prompt and state.stop:  # which ends the prompt
                order = dataclasses.replace(order, halt=Halt(signal.SIGTERM, self._config.grace))
            if order.kind == "halt" and self._all_blocked:
                order = dataclasses.replace(order, all_blocked=True)
            if order.kind == "run" and state.roles:
                order = dataclasses.replace(order, roles=self._roles.order(node_id))
            self.decision.orders.setdefault(node_id, order)
