"""The job's decisions: statuses and time in, a plan and orders out. No I/O and no clock.

    gather ──► run ──► halt ──► gather (restart, or a change of size)
       └────────┴────────┴────► done

Invariants:
- The driver commits the plan, by compare-and-set, before it sends the orders that follow from it.
  A deposed coordinator's commit fails, so an attempt never has two memberships.
- An attempt begins only when every node of the one before has stopped its ranks or is lost.
- With --preflight it begins only on nodes that have just passed their checks: see vetting.py.
- A status costs constant work and one answer; only a change of phase touches every node.
"""

from __future__ import annotations

import dataclasses
import math
import signal
from dataclasses import dataclass, field

from dlaunch.launcher.failure.outcome import Failure, Outcome, find_cause
from dlaunch.launcher.rendezvous import casualties, failures, orders
from dlaunch.launcher.rendezvous.evidence import Evidence
from dlaunch.launcher.rendezvous.messages import (
    FENCE,
    Halt,
    Node,
    Order,
    RendezvousConfig,
    Status,
    VersionMismatch,
)
from dlaunch.launcher.rendezvous.preflight import Vetting
from dlaunch.launcher.rendezvous.roster import Roster, seat
from dlaunch.launcher.rendezvous.state import JobState

# Only connection errors so far: the rank that closed its sockets gets this long to say why.
WAIT_FOR_CAUSE = 2.5
# A scheduler signals ranks and agent together, and a rank may die of it before its agent has heard.
SAME_SIGNAL = 0.5
# Nodes that are still on their way get this long to hear of a conflict that ended the job.
TELL_LATECOMERS = 2.0
QUICK_FAILURE = 3.0
MAX_BACKOFF = 30.0


@dataclass
class Step:
    """What the driver is to do, in this order."""

    endpoints: str = ""  # of a new attempt
    commit: bool = False
    orders: dict[str, Order] = field(default_factory=dict)


class Coordinator:
    def __init__(
        self, rules: RendezvousConfig, me: Node, epoch: int, new_run: str, found: JobState | None, now: float
    ) -> None:
        self._rules, self._me = rules, me
        self._vetting = Vetting(rules, epoch)
        self._fresh = JobState(new_run, epoch, me.host, me.settings, me.versions)
        if found and found.phase == "done":
            self._fresh.earlier_run, self._fresh.earlier_outcome = found.run, found.outcome
        elif found:
            self._fresh.earlier_run, self._fresh.earlier_outcome = found.earlier_run, found.earlier_outcome
        inherited = found is not None and found.phase != "done" and found.attempt >= 0
        self._adopt(dataclasses.replace(found, epoch=epoch) if found and inherited else self._fresh, now)
        # A plan that none of its nodes answers for was left by a killed job.
        self._abandoned_at = now + 2 * rules.heartbeat_interval if inherited else math.inf

    def _adopt(self, plan: JobState, now: float) -> None:
        self.plan = plan
        self._roster = Roster()
        self._assignments = plan.assignments()
        self._busy: set[str] = set()  # seated nodes whose ranks may be running
        gone = {*plan.lost, *plan.departed}
        for place in plan.slots:
            if place.id not in gone:
                self._roster.hear(Status(place.node()), now)
                self._busy.add(place.id)
        self._evidence = Evidence(plan.lost, now)
        self._step = Step(commit=True)
        # Dicts as ordered sets. Inherited nodes are called until they answer: they do not know of us yet.
        self._to_answer: dict[str, None] = {}
        self._unheard = dict.fromkeys(presence.status.node.id for presence in self._roster)
        # Nodes that start together get their places as their first answer, and no roll call before it.
        self._first_roll_call = now + self._rules.heartbeat_interval / 2
        self._next_summons = now
        self._phase_began = self._attempt_began = self._last_join = now
        self._not_before = now + FENCE if plan.lost else now
        self._cause_due = math.inf
        self._conflict_until = -math.inf
        self._on_hold: list[Status] = []
        self._fell_silent: list[Node] = []  # before a tolerant job began
        self._stragglers_due = math.inf

    # Events

    def receive(self, status: Status, now: float) -> None:
        plan, node = self.plan, status.node
        known = node.id in self._roster
        self._unheard.pop(node.id, None)
        if known and status.serial < self._roster[node.id].status.serial:
            return
        if status.leaving and not (known and status.stop):
            if known and not status.running and plan.phase != "done":
                self._lose(node.id, now, failures.node_left(node.host))
            return
        if self._abandoned_at < math.inf:
            if status.run != plan.run and node.id not in self._assignments:
                self._on_hold.append(status)
                self._step.orders[node.id] = dataclasses.replace(self._order("wait"), attempt=-1)
                return
            self._settle_inheritance(now)
        if plan.phase == "done":
            # A stranger belongs to the next job under this id, unless this one never got going.
            if known or self._conflict_until > now:
                self._roster.hear(status, now)
                self._to_answer[node.id] = None
        elif status.run and status.run == plan.earlier_run:
            self._dismiss(node.id, plan.earlier_outcome or Outcome())
        elif self._is_stale(status):
            self._dismiss(node.id, self.plan.ending(failures.dropped(node.host)))
        elif conflict := failures.settings_conflict(plan, node):
            self._refuse(node.id, conflict, now)
        else:
            self._hear(status, now)

    def receive_foreign(self, other: VersionMismatch, now: float) -> None:
        self._refuse(other.sender, failures.protocol_conflict(self._me.host, other), now)

    def presume_lost(self, node_id: str, now: float) -> None:
        """The predecessor has been silent for the whole timeout already."""
        if node_id in self._roster:
            self._lose(node_id, now)

    def resign(self) -> dict[str, Order]:
        """Orders that send everyone to find or elect a successor."""
        waiting = [*(presence.status for presence in self._roster), *self._on_hold]
        return {status.node.id: self._order("elect") for status in waiting}

    def step(self, now: float) -> Step:
        """Decide on all that was received, and on the time."""
        if now >= self._abandoned_at:
            on_hold = self._on_hold
            self._adopt(self._fresh, now)
            self._on_hold = on_hold
            self._settle_inheritance(now)
        if self._abandoned_at == math.inf:
            self._advance(now)
        if self._unheard and now >= self._next_summons:
            self._next_summons = now + self._rules.heartbeat_interval / 2
            self._unheard = {node_id: None for node_id in self._unheard if node_id in self._roster}
            self._to_answer.update(self._unheard)
        join_status = ""
        if self.plan.phase == "gather" and self._to_answer and self._abandoned_at == math.inf:
            if self.plan.attempt < 0 and now < self._first_roll_call and not self._vetting.is_open:
                step, self._step = self._step, Step()
                return step
            join_status = self._roster.join_status(self._rules)
        for node_id in self._to_answer:
            if node_id in self._roster:
                self._step.orders.setdefault(node_id, self._order_for(node_id, join_status))
        step, self._step, self._to_answer = self._step, Step(), {}
        return step

    def is_finished(self, now: float) -> bool:
        all_told = len(self._roster) + 1 >= self._rules.max_nodes
        return self.plan.phase == "done" and (all_told or now >= self._conflict_until)

    def deadline(self, now: float) -> float:
        """When `step` is next due, if nothing arrives."""
        rules = self._rules
        times = [self._abandoned_at, self._cause_due, self._not_before, self._last_join + rules.last_call]
        times += [
            self._phase_began + rules.join_timeout,
            self._conflict_until,
            now + rules.heartbeat_interval,
        ]
        times += [self._first_roll_call, self._stragglers_due, self._vetting.deadline]
        if self._unheard:
            times.append(self._next_summons)
        if silent := self._roster.longest_silent():
            times.append(silent.heard + rules.node_timeout)
        return min(time for time in times if time > now)

    # Hearing from a node

    def _settle_inheritance(self, now: float) -> None:
        self._abandoned_at = math.inf
        on_hold, self._on_hold = self._on_hold, []
        for status in on_hold:
            self._step.orders.pop(status.node.id, None)
            self.receive(status, now)

    def _is_stale(self, status: Status) -> bool:
        node_id = status.node.id
        unseated = status.running and node_id not in self._assignments
        return unseated or node_id in self.plan.lost or status.run not in ("", self.plan.run)

    def _hear(self, status: Status, now: float) -> None:
        plan, node = self.plan, status.node
        if node.id not in self._roster:
            self._last_join = now
        self._roster.hear(status, now)
        self._vetting.hear(status)
        self._to_answer[node.id] = None
        # Only now is it certain that the first claimant lives, and was not just restarted.
        for rival in self._roster.later_rivals(node):
            self._refuse(rival.id, failures.rank_conflict(node, rival), now)
        if node.id in self._assignments and status.attempt == plan.attempt:
            for failure in status.failures:
                self._evidence.add(node.id, failure, now)
            if not status.running:
                self._busy.discard(node.id)
        if status.stop and plan.phase != "done":
            self._hear_stop(status, status.stop, now)

    def _hear_stop(self, status: Status, stop: Failure, now: float) -> None:
        plan, node = self.plan, status.node
        seated = node.id in self._assignments
        spare = plan.attempt >= 0 and not seated and not status.stops_job
        evicted = status.stop_signal in (signal.SIGTERM, signal.SIGHUP) and not status.stops_job
        preempted = self._rules.elastic and evicted
        if node.serves_store and (spare or preempted):
            stop = dataclasses.replace(stop, hint=f"This node served the store. {failures.OUTLIVING_STORE}")
        if node.serves_store or not (spare or preempted):
            if plan.stop is None:
                plan.stop, self._step.commit = stop, True
        elif not seated or plan.phase == "gather":
            self._busy.discard(node.id)
            self._dismiss(node.id, self.plan.ending(stop))
            return
        just_failed = plan.phase == "halt" and plan.failed and now - self._phase_began < SAME_SIGNAL
        if plan.phase == "run" or just_failed:
            self._halt(Halt(status.stop_signal, self._rules.grace), now)

    def _refuse(self, node_id: str, conflict: Failure, now: float) -> None:
        """Before the first attempt nobody can tell which side is wrong, so all are told."""
        self._dismiss(node_id, Outcome(conflict))
        if self.plan.attempt < 0 and self.plan.phase != "done":
            self._conflict_until = now + TELL_LATECOMERS
            self._finish(Outcome(conflict), now)

    def _dismiss(self, node_id: str, outcome: Outcome) -> None:
        self._release(node_id)
        self._step.orders[node_id] = dataclasses.replace(self._order("done"), outcome=outcome)

    def _lose(self, node_id: str, now: float, failure: Failure | None = None) -> None:
        if node_id in self._busy:
            failure = failure or failures.node_lost(self._roster[node_id].status.node.host, self._rules)
            self._busy.discard(node_id)
            self._not_before = max(self._not_before, now + FENCE)
            self.plan.lost[node_id] = failure
            self._evidence.add(node_id, failure, self._roster[node_id].heard)
            self._step.commit = True
        self._release(node_id)

    def _release(self, node_id: str) -> None:
        """Between attempts the plan records who went, so that a successor does not wait for them."""
        if self.plan.phase == "gather" and node_id in self._assignments and node_id in self._roster:
            self.plan.departed.append(node_id)
            self._step.commit = True
        self._roster.remove(node_id)
        self._vetting.forget(node_id)

    # Transitions

    def _advance(self, now: float) -> None:
        while (silent := self._roster.longest_silent()) and now >= silent.heard + self._rules.node_timeout:
            if self._rules.tolerant:
                self._fell_silent.append(silent.status.node)
            self._lose(silent.status.node.id, now)
        if self.plan.phase == "run" and self._rules.tolerant:
            self._watch_tolerantly(now)
        elif self.plan.phase == "run":
            self._watch_attempt(now)
        if self.plan.phase == "halt" and not self._busy:
            self._judge_attempt(now)
        if self.plan.phase == "gather":
            self._gather(now)

    def _watch_attempt(self, now: float) -> None:
        rules, seats = self._rules, len(self.plan.slots)
        usable = len(self._vetting.fit if rules.preflight else self._roster)
        if self._evidence.failed:
            self._cause_due = min(self._cause_due, now + WAIT_FOR_CAUSE)
            known = not find_cause(self._evidence.failures()).secondary
            if known or now >= self._cause_due or not self._busy:
                self._halt(
                    Halt(signal.SIGTERM, rules.failure_grace, after_failure=True, inquire=not known), now
                )
        elif not self._busy:
            self._finish(self.plan.ending(None), now)
        elif (
            len(self._busy) == seats < min(rules.max_nodes, usable)
            and now >= self._last_join + rules.last_call
            and self._all_answering(now)
        ):
            self._halt(Halt(signal.SIGTERM, rules.grace), now)

    def _watch_tolerantly(self, now: float) -> None:
        """Once a node has succeeded, the rest have until a silent one among them would count as lost."""
        plan, rules = self.plan, self._rules
        found = self._evidence.failures()
        ended = len(plan.slots) - len(self._busy)
        if ended > len(found):
            self._stragglers_due = min(
                self._stragglers_due, now + rules.node_timeout + rules.heartbeat_interval
            )
        if not self._busy or now >= self._stragglers_due:
            plan.casualties = [*plan.casualties, *casualties.seated(plan, found, self._busy)]
            self._finish(plan.ending(None), now)

    def _judge_attempt(self, now: float) -> None:
        plan = self.plan
        failed = plan.failed and self._evidence.failed
        plan.outcome = orders.verdict(plan, self._evidence.in_order()) if failed else None
        cause = plan.outcome.cause if plan.outcome else None
        if plan.outcome and cause and not (cause.retry and plan.restarts < self._rules.max_restarts):
            self._finish(plan.outcome, now)
            return
        if cause and not plan.stop:
            plan.restarts += 1
            quick = self._phase_began - self._attempt_began < QUICK_FAILURE
            plan.quick_failures = plan.quick_failures + 1 if quick else 0
            if plan.quick_failures > 1:
                backoff = min(MAX_BACKOFF, 0.5 * 2 ** min(plan.quick_failures - 2, 10))
                self._not_before = max(self._not_before, now + backoff)
        plan.phase = "gather"
        plan.departed = [place.id for place in plan.slots if place.id not in self._roster]
        for presence in [] if plan.stop else list(self._roster):
            if stop := presence.status.stop:
                self._dismiss(presence.status.node.id, self.plan.ending(stop))
        self._changed(now)

    def _gather(self, now: float) -> None:
        rules, plan, here = self._rules, self.plan, len(self._roster)
        if here < rules.min_nodes:
            self._vetting.close()
        if plan.stop:
            self._finish(self.plan.ending(plan.stop), now)
        elif here < rules.min_nodes and not (
            rules.tolerant and here and now >= self._phase_began + rules.join_timeout
        ):
            if now >= self._phase_began + rules.join_timeout:
                late = failures.join_timeout(rules, self._roster.join_status(rules))
                self._finish(self.plan.ending(late), now)
        elif (
            (here >= rules.max_nodes or now >= self._last_join + rules.last_call)
            and now >= self._not_before
            and self._all_answering(now)
            and not self._busy
        ):
            self._fill_seats(now)

    def _all_answering(self, now: float) -> bool:
        """A node that has missed beats, or whose rank a newcomer claims, may be dead: wait and see."""
        silent = self._roster.longest_silent()
        return (
            bool(silent and now - silent.heard < 3 * self._rules.heartbeat_interval)
            and not self._roster.contested()
        )

    def _fill_seats(self, now: float) -> None:
        plan = self.plan
        if not self._rules.preflight:
            nodes = [presence.status.node for presence in self._roster]
            self._begin_attempt(seat(nodes, [place.id for place in plan.slots], self._rules.max_nodes), now)
            return
        if self._vetting.open_if_due(now):
            self._answer_all()
        decision = self._vetting.decide(plan, self._roster, now)
        if isinstance(decision, Failure):
            self._finish(plan.ending(decision), now)
        elif decision:
            self._begin_attempt(decision, now)

    def _begin_attempt(self, nodes: list[Node], now: float) -> None:
        plan = self.plan
        self._step.endpoints = plan.begin_attempt([self._roster[node.id].status for node in nodes])
        plan.notes = [*self._vetting.conclude(), *failures.version_warnings(nodes)]
        if self._rules.tolerant:
            plan.casualties = casualties.absent(self._rules, nodes, self._fell_silent)
        self._assignments = plan.assignments()
        self._busy, self._evidence = set(self._assignments), Evidence({}, now)
        self._attempt_began = now
        self._changed(now)

    def _halt(self, halt: Halt, now: float) -> None:
        self.plan.phase, self.plan.halt, self.plan.failed = "halt", halt, halt.after_failure
        self._changed(now)

    def _finish(self, outcome: Outcome, now: float) -> None:
        self.plan.phase, self.plan.outcome = "done", outcome
        self._changed(now)

    def _changed(self, now: float) -> None:
        self._phase_began, self._cause_due, self._step.commit = now, math.inf, True
        self._answer_all()

    # Answers

    def _answer_all(self) -> None:
        self._to_answer.update((presence.status.node.id, None) for presence in self._roster)

    def _order(self, kind: str) -> Order:
        plan = self.plan
        return Order(kind, plan.epoch, self._me.id, plan.run, plan.attempt)  # type: ignore[arg-type]

    def _order_for(self, node_id: str, join_status: str) -> Order:
        plan, status = self.plan, self._roster[node_id].status
        started = status.attempt == plan.attempt
        order = orders.order_for(plan, self._me.id, self._assignments.get(node_id), started, join_status)
        vetted = self._rules.preflight and order.kind == "wait"
        return self._vetting.amend(order, plan, status) if vetted else order
