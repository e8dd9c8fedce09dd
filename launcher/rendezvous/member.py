"""One node's side of the rendezvous: orders, local events and time in, actions out. No I/O and no clock.

Invariants:
- Ranks of an attempt start at most once, and only while no others run here.
- Each round of the preflight is run at most once, and never begins while ranks run here.
- Orders from an earlier epoch are ignored.
- `Finish` comes once, last, and only when no ranks run here.
- A node that cannot reach the store for the node timeout stops its ranks, since the rest of the
  job gives it up at that time. Before the job has begun, it waits for the join timeout instead.
"""

from __future__ import annotations

import dataclasses
import math
import signal
from typing import Any

from dlaunch.launcher import formatting
from dlaunch.launcher.events import AttemptFailed, Joined, Notice, Waiting
from dlaunch.launcher.failure import root_cause
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.rendezvous import failures, pace
from dlaunch.launcher.rendezvous.commit_messages import CommitOrder, CommitStatus
from dlaunch.launcher.rendezvous.contact import Contact
from dlaunch.launcher.rendezvous.member_messages import (
    Connected,
    Elect,
    Finish,
    MemberAction,
    MemberInput,
    NodeGone,
    Paused,
    Reconnect,
    RunPreflight,
    Send,
    Start,
    StatusStored,
    StoreFailed,
    StoreReset,
    StoreTrouble,
)
from dlaunch.launcher.rendezvous.messages import (
    FENCE,
    Halt,
    LeaderRecord,
    Node,
    Order,
    RendezvousConfig,
    Status,
    VersionMismatch,
)
from dlaunch.launcher.rendezvous.roles import RoleStatus
from dlaunch.launcher.rendezvous.store_freeze import SETTLING

# Enough to find the cause among a node's ranks, while statuses stay small.
_DETAILED_FAILURES = 4
# How long a node that was told to stop waits for the job's common verdict, once its ranks are gone.
_VERDICT_WAIT = 1.0


class Member:
    def __init__(self, config: RendezvousConfig, node: Node, ports: list[int], now: float) -> None:
        self._given = self._config = self._announced = config
        self.status = Status(node, ports=ports)
        self._leader: LeaderRecord | None = None
        self._contact, self._is_following = Contact(config, now), False
        self._began = now
        self._told_since = now  # the present leader, of the store's freeze
        self._next_heartbeat = self._give_up = math.inf
        self._halt: Halt | None = None
        self._all_blocked = False  # as the coordinator last said
        self._commit_order: CommitOrder | None = None
        self._round: list[int] = []  # the latest that was asked for
        self._reported = 0  # attempts whose failure was shown
        self._restarts_left = 0  # a spare is not told
        self._outcome: Outcome | None = None
        self._left_ranks_running = False  # so the outcome cannot know whom the halt cuts short
        self._finished = False
        self._actions: list[MemberAction] = []
        self._keep_pace(0, now)
        self._announce_pace()

    # From other nodes

    def handle(self, event: MemberInput, now: float) -> None:
        match event:
            case Connected(node):
                self.status = dataclasses.replace(self.status, node=node)
                self._keep_pace(0, now)
                self._announce_pace()
                self._actions.append(Elect(self._leader))
            case LeaderRecord():
                self._follow(event, now)
            case StatusStored():
                self._contact.reached_store(now)
            case StoreTrouble(text):
                self._contact.store_trouble = text
                if not self.status.run:
                    self._actions.append(Waiting(text))
            case StoreReset(failure):
                self._on_store_reset(failure)
            case Paused(seconds):
                self._on_pause(seconds, now)
            case StoreFailed(failure):  # an embedded store takes the job with it
                self._leave_alone(failure, job_is_over=bool(self.status.node.store_host))
            case Order() if self._is_following:  # else it is from before the store was reset
                self._follow(LeaderRecord(event.epoch, event.leader), now)
                if self._leader and event.epoch == self._leader.epoch and not self._outcome:
                    self._contact.heard, self._contact.was_answered = now, True
                    self._keep_pace(event.node_timeout, now)
                    if (
                        self.status.store_freeze
                        and now > self._told_since + SETTLING * self._config.heartbeat_interval
                    ):
                        self._update(store_freeze=None)
                    self._obey(event)
            case VersionMismatch():
                self._leave(Outcome(failures.protocol_conflict(self.status.node.host, event)))
            case CommitStatus():
                self._hear_commits(event)
            case NodeGone(served_store=True):  # the job cannot go on, so the ranks need not hurry
                self._leave_alone(failures.with_store(event.failure), job_is_over=True)
            case NodeGone(node_id, failure, _, may_return):
                replaced = [each for each in self.status.replaced if each != node_id]
                replaced += [node_id] if may_return else []
                self._update(gone={**self.status.gone, node_id: failure}, replaced=replaced)
                self._replace_gone_leader()

    def _follow(self, leader: LeaderRecord, now: float) -> None:
        self._contact.reached_store(now)
        self._is_following = True
        if self._leader is None or leader.epoch > self._leader.epoch:
            self._leader, self._contact.heard, self._next_heartbeat = leader, now, now
            self._told_since = now
            self._replace_gone_leader()

    def _keep_pace(self, ordered: float, now: float) -> None:
        at_least = max(ordered, self.status.node.failover_seconds)
        if at_least != self._config.node_timeout:
            self._config = self._contact.config = pace.paced(self._given, self._given.min_nodes, at_least)
            if self._next_heartbeat < math.inf:
                self._next_heartbeat = min(self._next_heartbeat, now + self._config.heartbeat_interval)

    def _announce_pace(self) -> None:
        if self._config.node_timeout > self._announced.node_timeout:
            self._announced = self._config
            self._actions.append(Notice(pace.explain(self._given, self._config, self.status.node)))

    def _replace_gone_leader(self) -> None:
        if self._leader and (failure := self.status.gone.get(self._leader.leader)):
            self._actions.append(Elect(self._leader, presume_lost=True, failure=failure))

    def _on_store_reset(self, failure: Failure) -> None:
        """Until the job has begun, the store holds nothing that the nodes cannot say again."""
        if self._outcome is None and not self.status.run:
            self._is_following, self._contact.was_answered = False, False
            self._actions.append(Reconnect())
        else:
            self._leave_alone(failure, job_is_over=True)

    def _on_pause(self, seconds: float, now: float) -> None:
        node, config = self.status.node, self._config
        if node.serves_store and seconds >= config.node_timeout - config.heartbeat_interval:
            self._told_since = now
            self._update(store_freeze=failures.store_frozen(node, seconds))

    def _obey(self, order: Order) -> None:
        if order.commits and order.commits != self._commit_order:
            self._commit_order = order.commits
            self._actions.append(order.commits)
        if order.kind == "done":
            self._leave(order.outcome or Outcome())
            self._next_heartbeat = math.inf  # the coordinator knows, and may be gone
            return
        if order.kind == "elect":
            self._actions.append(Elect())
            return
        if order.attempt >= 0 and not self.status.run:
            self.status = dataclasses.replace(self.status, run=order.run)
        if order.previous and order.previous.attempts > self._reported:
            self._reported = order.previous.attempts
            self._actions.append(AttemptFailed(order.previous))
        if order.preflight_round > self._round and not (self.status.running or self.status.stop):
            self._round = order.preflight_round
            self._actions.append(RunPreflight(self._round))
        if order.kind == "wait":
            self._actions += map(Notice, order.notes)
        if order.kind == "wait" and order.join_status:
            self._actions.append(Waiting(order.join_status, order.attempt >= 0 > self.status.attempt))
        elif order.attempt > self.status.attempt and (order.assignment or order.halt):
            self._enter_attempt(order)
        elif order.halt and order.attempt == self.status.attempt:
            self._all_blocked = order.all_blocked
            self._stop_ranks(order.halt)
        elif order.roles and order.attempt == self.status.attempt and self.status.running:
            self._actions.append(order.roles)

    # From this node

    def _hear_commits(self, commits: CommitStatus) -> None:
        """What a node holds changes several times in a commit, and counts only once its ranks have ended."""
        before = self.status.commits and dataclasses.replace(self.status.commits, holdings=commits.holdings)
        self._update(commits=commits, can_wait=self.status.running and before == commits)

    def rank_failed(self, failure: Failure) -> None:
        by_rank = {known.key: known for known in self.status.failures}
        if failure.has_failed and failure.blame != "cause" and len(by_rank) >= _DETAILED_FAILURES:
            failure = dataclasses.replace(failure, detail="", message=failure.message[:80])
        # Once one is known, further victims change only the verdict, which waits for the end of all ranks.
        can_wait = failure.blame in ("victim", "peer-gone") and any(
            each.has_failed for each in by_rank.values()
        )
        by_rank[failure.key] = failure
        self._update(failures=list(by_rank.values()), can_wait=can_wait and self.status.running)
        if failure.blame == "cause" and self._halt is None:
            grace = self._config.failure_grace
            self._stop_ranks(Halt(signal.SIGTERM, grace, after_failure=True, saving=self.status.saving))

    def roles_changed(self, status: RoleStatus) -> None:
        self._update(roles=status)

    def rank_is_saving(self) -> None:
        self._update(saving=True)

    def at_prompt(self, at_prompt: bool) -> None:
        if at_prompt != self.status.at_prompt:
            self._update(at_prompt=at_prompt)

    def ranks_blocked(self, blocked: bool) -> None:
        if blocked != self.status.blocked:
            self._all_blocked = False
            self._update(blocked=blocked)

    @property
    def all_blocked(self) -> bool:
        """No rank of the job is at work, as far as this node can still learn."""
        return self.status.blocked and (self._all_blocked or self.status.leaving)

    def preflight_done(self, request: RunPreflight, failure: Failure | None) -> None:
        if request.round == self._round:
            self._update(preflight_round=request.round, preflight_failure=failure)

    def ranks_ended(self, ports: list[int]) -> None:
        self._update(running=False, ports=ports, saving=False, blocked=False)

    def stop(self, signum: int, reason: Failure, *, whole_job: bool = False) -> None:
        if self.status.stop is None:
            self._update(stop=reason, stop_signal=signum, stops_job=whole_job)
            self._stop_ranks(Halt(signum, self._config.grace))

    def request_restart(self) -> None:
        self._update(restart=self.status.attempt)

    def fail_node(self, fault: Failure) -> None:
        """This node cannot go on. The others are told why."""
        if self._outcome is None:
            self._update(fault=fault)
            self._leave_alone(fault)

    def _leave_alone(self, failure: Failure, *, job_is_over: bool = False) -> None:
        """Without the coordinator's verdict. Failures that the job has got over no longer count."""
        own = self.status.failures if self._reported <= self.status.attempt else []
        cause = root_cause.own_cause(own, failure)
        # Ranks fail of the store's loss too, each in its own way.
        if failure.kind == "store-lost" and cause is not failure:
            cause = dataclasses.replace(failure, detail=f"also: {cause.message}")
        cause = self.status.stop or cause
        outcome = Outcome(cause, self.status.attempt + 1, cut_short=root_cause.own_cut_short(own))
        if job_is_over:
            outcome = root_cause.with_restarts_left(outcome, self._restarts_left)
        self._leave(outcome, job_is_over=job_is_over)

    def _leave(self, outcome: Outcome, *, job_is_over: bool = False) -> None:
        """As soon as no ranks run here."""
        if self._outcome is None:
            self._outcome, self._left_ranks_running = outcome, self.status.running
            self._update(leaving=True)
            if self._halt is None or not self.status.stop:
                config = self._config
                fenced = not job_is_over and (config.elastic or config.max_restarts > 0)
                grace = min(config.grace, FENCE / 2) if fenced else config.failure_grace
                self._stop_ranks(Halt(signal.SIGTERM, grace, after_failure=True, fenced=fenced))

    # Time

    def step(self, now: float) -> list[MemberAction]:
        """What to do now, given the events since the last step."""
        if self._finished:
            return []
        if self._outcome is None:
            self._check_deadlines(now)
        if self._leader and self._is_following and now >= self._next_heartbeat:
            self._next_heartbeat = now + self._config.heartbeat_interval
            self._actions.append(Send(self._leader, self.status))
        if self._outcome and not self.status.running:
            self._finished = True
            cut_short = self._outcome.cut_short
            if self._left_ranks_running:
                cut_short = root_cause.own_cut_short(self.status.failures)
            self._actions.append(Finish(dataclasses.replace(self._outcome, cut_short=cut_short)))
        actions, self._actions = self._actions, []
        return actions

    def deadline(self, now: float) -> float:
        config = self._config
        # The clock takes a longer gap than the given heartbeat for a pause.
        times = [self._next_heartbeat, self._give_up, now + self._given.heartbeat_interval]
        times += self._contact.deadlines()
        return min(time for time in [*times, self._began + config.join_timeout] if time > now)

    def _check_deadlines(self, now: float) -> None:
        config, status = self._config, self.status
        if status.stop and not status.running:
            # Other nodes' ranks may use the whole grace; wait for them while the coordinator answers.
            self._give_up = self._contact.heard + (_VERDICT_WAIT if self._leader else 0)
            self._give_up += 2 * config.heartbeat_interval if self._contact.was_answered else 0
            if now >= self._give_up:
                self._leave_alone(status.stop)
                return
        if not self._is_following or (not status.run and self._contact.store_is_silent(now)):
            if now >= self._began + config.join_timeout:
                hint = "Check that address, and that the node which owns it has started."
                self._leave_alone(failures.join_timeout(config, self._contact.store_trouble, hint))
        elif self._contact.store_is_silent(now):
            reason = f"{self._contact.store_trouble} (for {formatting.duration(config.node_timeout)})"
            hint = "Either this node is cut off, or the store is down."
            self._leave_alone(failures.store_lost(status.node, reason, hint))
        elif self._contact.leader_is_silent(now):
            self._actions.append(Elect(self._leader, presume_lost=self._contact.was_answered))
            self._contact.heard = now

    # Ranks

    def _enter_attempt(self, order: Order) -> None:
        if self.status.running:
            self._leave_alone(failures.dropped(self.status.node.host))
            return
        assignment = None if self.status.stop else order.assignment
        self._halt = None
        # The coordinator takes it that the ranks run, and need not hear so from thousands of nodes at once.
        can_wait = assignment is not None and not pace.is_small(assignment.nnodes)
        self._update(
            attempt=order.attempt, running=assignment is not None, failures=[], roles=None, can_wait=can_wait
        )
        self._restarts_left = self._config.max_restarts - assignment.restarts if assignment else 0
        if assignment:
            self._announce_pace()
            self._actions += [Joined(order.attempt, order.notes), Start(assignment)]

    def _stop_ranks(self, halt: Halt) -> None:
        is_graceful = self.status.stop and self._halt and not self._halt.after_failure
        if self.status.running and halt != self._halt and not is_graceful:
            self._halt = halt
            self._actions.append(halt)

    def _update(self, *, can_wait: bool = False, **changes: Any) -> None:
        self.status = dataclasses.replace(self.status, serial=self.status.serial + 1, **changes)
        if not can_wait:  # for the next status
            self._next_heartbeat = -math.inf
