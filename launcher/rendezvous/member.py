"""One node's decisions: orders, local events and time in, actions out. No I/O and no clock.

Invariants:
- Ranks of an attempt start at most once, and only while no others run here.
- Each round of the preflight is run at most once, and never begins while ranks run here.
- Orders from an earlier epoch are ignored.
- `Finish` comes once, last, and only when no ranks run here.
- A node that cannot reach the store for the node timeout stops its ranks, since the rest of the
  job gives it up at that time.
"""

from __future__ import annotations

import dataclasses
import math
import signal
from dataclasses import dataclass

from dlaunch.launcher import formatting
from dlaunch.launcher.failure.outcome import Failure, Outcome, find_cause
from dlaunch.launcher.rendezvous import failures
from dlaunch.launcher.rendezvous.evidence import is_crash
from dlaunch.launcher.rendezvous.messages import (
    FENCE,
    Assignment,
    Halt,
    LeaderRecord,
    Node,
    Order,
    RendezvousConfig,
    Status,
)

# Enough to find the cause among a node's ranks, while statuses stay small.
_DETAILED_FAILURES = 4
# How long a node that was told to stop waits for the job's common verdict, once its ranks are gone.
_FAREWELL = 1.0


@dataclass(frozen=True)
class Send:
    lead: LeaderRecord
    status: Status


@dataclass(frozen=True)
class Elect:
    """Learn who leads, and take over if that is nobody, or still `silent`."""

    silent: LeaderRecord | None = None
    presume_lost: bool = False

    def lost_leader(self, successor: LeaderRecord) -> str | None:
        """The node that `successor` may count as lost without waiting for it again."""
        if self.silent and self.presume_lost and successor.epoch == self.silent.epoch + 1:
            return self.silent.leader
        return None


@dataclass(frozen=True)
class Start:
    assignment: Assignment
    notes: list[str]


@dataclass(frozen=True)
class Examine:
    """Run the preflight, in place of any that is under way, and answer with `examined`."""

    round: list[int]


@dataclass(frozen=True)
class Notice:
    notes: list[str]


@dataclass(frozen=True)
class Waiting:
    text: str


@dataclass(frozen=True)
class Restarting:
    outcome: Outcome


@dataclass(frozen=True)
class Finish:
    outcome: Outcome


Action = Send | Elect | Start | Halt | Examine | Notice | Waiting | Restarting | Finish


class Member:
    def __init__(self, rules: RendezvousConfig, node: Node, ports: list[int], now: float) -> None:
        self._rules = rules
        self.status = Status(node, ports=ports)
        self._lead: LeaderRecord | None = None
        self._answered = False  # by any coordinator
        self._heard = self._began = self._stored = now
        self._next_beat = self._give_up = math.inf
        self._store_trouble = "no answer from the store"
        self._halt: Halt | None = None
        self._round: list[int] = []  # the latest that was asked for
        self._reported = 0  # attempts whose failure was shown
        self._outcome: Outcome | None = None
        self._finished = False
        self._actions: list[Action] = []

    # From the store

    def connected(self, node: Node) -> None:
        """`node` now has its addresses."""
        self.status = dataclasses.replace(self.status, node=node)
        self._actions.append(Elect())

    def elected(self, lead: LeaderRecord, now: float) -> None:
        self.stored(now)
        if self._lead is None or lead.epoch > self._lead.epoch:
            self._lead, self._heard, self._next_beat = lead, now, now

    def stored(self, now: float) -> None:
        if now - self._stored > 2 * self._rules.heartbeat_interval:
            self._heard = now  # we were out of touch ourselves, so the leader's silence proves nothing
        self._stored, self._store_trouble = now, "no answer from the store"

    def store_trouble(self, text: str) -> None:
        self._store_trouble = text
        if self._lead is None:
            self._actions.append(Waiting(text))

    def receive(self, order: Order, now: float) -> None:
        self.elected(LeaderRecord(order.epoch, order.leader), now)
        if self._lead is None or order.epoch < self._lead.epoch or self._outcome:
            return
        self._heard, self._answered = now, True
        if order.kind == "done":
            self.end(order.outcome or Outcome())
            self._next_beat = math.inf  # the coordinator knows, and may be gone
            return
        if order.kind == "elect":
            self._actions.append(Elect())
            return
        if order.attempt >= 0 and not self.status.run:
            self.status = dataclasses.replace(self.status, run=order.run)
        if order.previous and order.previous.attempts > self._reported:
            self._reported = order.previous.attempts
            self._actions.append(Restarting(order.previous))
        if order.check > self._round and not (self.status.running or self.status.stop):
            self._round = order.check
            self._actions.append(Examine(order.check))
        if order.kind == "wait" and order.notes:
            self._actions.append(Notice(order.notes))
        if order.kind == "wait" and order.join_status:
            self._actions.append(Waiting(order.join_status))
        elif order.attempt > self.status.attempt and (order.assignment or order.halt):
            self._enter_attempt(order)
        elif order.halt and order.attempt == self.status.attempt:
            self._stop_ranks(order.halt)

    # From this node

    def rank_failed(self, failure: Failure) -> None:
        failures = {known.rank: known for known in self.status.failures}
        if failure.secondary and not failure.suspect and len(failures) >= _DETAILED_FAILURES:
            failure = dataclasses.replace(failure, detail="", message=failure.message[:80])
        failures[failure.rank] = failure
        self._update(failures=list(failures.values()))
        if not failure.secondary and self._halt is None:
            self._stop_ranks(Halt(signal.SIGTERM, self._rules.failure_grace, after_failure=True))

    def examined(self, request: Examine, unfit: Failure | None) -> None:
        if request.round == self._round:
            self._update(checked=request.round, unfit=unfit)

    def ranks_ended(self, ports: list[int]) -> None:
        self._update(running=False, ports=ports)

    def stop(self, signum: int, reason: Failure, *, whole_job: bool = False) -> None:
        if self.status.stop is None:
            self._update(stop=reason, stop_signal=signum, stops_job=whole_job)
            self._stop_ranks(Halt(signum, self._rules.grace))

    def end(self, outcome: Outcome) -> None:
        """Leave the job with this outcome, as soon as no ranks run here."""
        if self._outcome is None:
            self._outcome = outcome
            self._update(leaving=True)
            if self._halt is None or not self.status.stop:
                self._stop_ranks(Halt(signal.SIGTERM, min(self._rules.grace, FENCE / 2), after_failure=True))

    def give_up(self, failure: Failure) -> None:
        """Leave without the coordinator. What this node knows first-hand outranks `failure`, unless
        the job has got over it, or it is a crash that the loss of the other ranks would explain."""
        current = self.status.failures if self._reported <= self.status.attempt else []
        own = [known for known in current if not (known.secondary or is_crash(known))]
        cause = self.status.stop or (find_cause(own) if own else failure)
        self.end(Outcome(cause, attempts=self.status.attempt + 1))

    # Time

    def step(self, now: float) -> list[Action]:
        """What to do now, given the events since the last step."""
        if self._finished:
            return []
        if self._outcome is None:
            self._check_deadlines(now)
        if self._lead and now >= self._next_beat:
            self._next_beat = now + self._rules.heartbeat_interval
            self._actions.append(Send(self._lead, self.status))
        if self._outcome and not self.status.running:
            self._finished = True
            self._actions.append(Finish(self._outcome))
        actions, self._actions = self._actions, []
        return actions

    def deadline(self, now: float) -> float:
        times = [
            self._next_beat,
            self._give_up,
            now + self._rules.heartbeat_interval,
            self._heard + self._patience(),
        ]
        times += [self._stored + self._rules.node_timeout, self._began + self._rules.join_timeout]
        return min(time for time in times if time > now)

    def _patience(self) -> float:
        """A leader that has never answered is probably the trace of a killed job."""
        return self._rules.node_timeout if self._answered else 2 * self._rules.heartbeat_interval

    def _is_unanswered(self, now: float) -> bool:
        """Our statuses do reach the store, so the silence is the leader's."""
        beat = self._rules.heartbeat_interval
        return self._stored > max(self._heard + beat / 2, now - 1.5 * beat)

    def _check_deadlines(self, now: float) -> None:
        rules, status = self._rules, self.status
        if status.stop and not status.running:
            # Other nodes' ranks may use the whole grace; wait for them while the coordinator answers.
            patience = (
                _FAREWELL + 2 * rules.heartbeat_interval if self._answered else _FAREWELL if self._lead else 0
            )
            self._give_up = self._heard + patience
            if now >= self._give_up:
                self.give_up(status.stop)
                return
        if self._lead is None:
            if now >= self._began + rules.join_timeout:
                hint = "Check --store, and that the node which owns that address has started."
                self.give_up(failures.join_timeout(rules, self._store_trouble, hint))
        elif now >= self._stored + rules.node_timeout:
            reason = f"{self._store_trouble} (for {formatting.duration(rules.node_timeout)})"
            hint = "Either this node is cut off, or the store is down."
            self.give_up(failures.store_lost(status.node, reason, hint))
        elif now >= self._heard + self._patience() and self._is_unanswered(now):
            self._actions.append(Elect(self._lead, presume_lost=self._answered))
            self._heard = now

    # Ranks

    def _enter_attempt(self, order: Order) -> None:
        if self.status.running:
            self.give_up(failures.dropped(self.status.node.host))
            return
        starting = order.assignment is not None and self.status.stop is None
        self._halt = None
        self._update(attempt=order.attempt, running=starting, failures=[])
        if starting and order.assignment:
            self._actions.append(Start(order.assignment, order.notes))

    def _stop_ranks(self, halt: Halt) -> None:
        if self.status.running and halt != self._halt and not (self.status.stop and self._is_graceful()):
            self._halt = halt
            self._actions.append(halt)

    def _is_graceful(self) -> bool:
        return self._halt is not None and not self._halt.after_failure

    def _update(self, **changes: object) -> None:
        self.status = dataclasses.replace(self.status, serial=self.status.serial + 1, **changes)  # type: ignore[arg-type]
        self._next_beat = -math.inf
