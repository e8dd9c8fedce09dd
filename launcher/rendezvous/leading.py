"""Drives the coordinator, on a thread of the agent that was elected."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from dlaunch.collectives.environment import ENDPOINTS_KEY
from dlaunch.launcher import codec
from dlaunch.launcher.rendezvous import wire
from dlaunch.launcher.rendezvous.clock import Clock
from dlaunch.launcher.rendezvous.coordinator import Coordinator, Step
from dlaunch.launcher.rendezvous.messages import (
    LeaderRecord,
    Node,
    Order,
    RendezvousConfig,
    Status,
    VersionMismatch,
)
from dlaunch.launcher.rendezvous.state import JobState
from dlaunch.store import Store, StoreError, StoreTimeout, StoreUnavailable
from dlaunch.store.housekeeping import purge
from dlaunch.store.mailbox import Mailboxes

T = TypeVar("T")

_RETRY_PAUSE = 0.2


def persist(request: Callable[[], T], closed: threading.Event) -> T:
    """Repeat a request through an outage. The member's deadline on the store ends that, by `closed`."""
    while True:
        try:
            return request()
        except StoreUnavailable as error:
            if error.reason == "gone" or closed.wait(_RETRY_PAUSE):
                raise


class Leadership:
    """`run` is the only method that waits for messages or time."""

    def __init__(
        self,
        keys: Store,
        rules: RendezvousConfig,
        me: Node,
        lead: LeaderRecord,
        lost: str | None,
        clock: Clock,
    ) -> None:
        self._keys, self._rules, self._me, self._lead, self._lost = keys, rules, me, lead, lost
        self._boxes = Mailboxes(keys)
        self._inbox = wire.statuses_box(lead)
        self._clock = clock
        self._next_check = clock.now() + rules.heartbeat_interval
        self._leaving = threading.Event()
        self._committed: bytes | None = None

    def leave(self) -> None:
        if not self._leaving.is_set():
            self._leaving.set()
            self._boxes.post([(self._inbox, b"")])

    def run(self) -> None:
        """Returns when the job is over, this node leaves, or another has taken over."""
        if (coordinator := self.take_over()) is None:
            return
        cursor, patience = "", self.turn(coordinator, [])
        while patience is not None:
            cursor, messages = self._receive(cursor, patience)
            patience = self.turn(coordinator, messages)

    def turn(self, coordinator: Coordinator, messages: Sequence[bytes]) -> float | None:
        """Act on these messages. Returns how long to wait for more, or None once the lead has ended."""
        now = self._clock.now()
        for data in messages:
            message = wire.decode(Status, data)
            if isinstance(message, Status):
                coordinator.receive(message, now)
            elif isinstance(message, VersionMismatch):
                coordinator.receive_foreign(message, now)
        if self._is_deposed(now) or not self._carry_out(coordinator, coordinator.step(now)):
            self._post(coordinator.resign())
            return None
        # A deadline that passed while the store was busy must not be skipped.
        due, now = coordinator.deadline(now), self._clock.now()
        if coordinator.is_finished(now) or (self._leaving.is_set() and coordinator.plan.phase != "done"):
            self._resign(coordinator)
            return None
        return max(0.0, due - now)

    def _is_deposed(self, now: float) -> bool:
        """With nothing to commit we would never find out, and would keep our nodes from the successor."""
        if now < self._next_check:
            return False
        self._next_check = now + self._rules.heartbeat_interval
        return not self._holds_lead()

    def _holds_lead(self) -> bool:
        return persist(lambda: self._keys.get(wire.LEADER_KEY, timeout=0), self._leaving) == codec.dumps(
            self._lead
        )

    def _receive(self, cursor: str, timeout: float) -> tuple[str, list[bytes]]:
        return persist(lambda: self._boxes.receive(self._inbox, cursor, timeout), self._leaving)

    def take_over(self) -> Coordinator | None:
        """The predecessor may still be writing: read its plan until our first commit sticks."""
        while True:
            try:
                self._committed = persist(lambda: self._keys.get(wire.STATE_KEY, timeout=0), self._leaving)
            except StoreTimeout:
                self._committed = None
            found = wire.decode(JobState, self._committed)
            plan = found if isinstance(found, JobState) else None
            now = self._clock.now()
            coordinator = Coordinator(self._rules, self._me, self._lead.epoch, os.urandom(4).hex(), plan, now)
            if self._lost:
                coordinator.presume_lost(self._lost, now)
            if not self._holds_lead():
                return None
            if self._commit(coordinator.plan):
                return coordinator

    def _commit(self, plan: JobState) -> bool:
        sealed = wire.encode(self._me, plan)
        if sealed == self._committed:
            return True
        stored = persist(
            lambda: self._keys.compare_set(wire.STATE_KEY, self._committed, sealed), self._leaving
        )
        self._committed = sealed
        return stored == sealed

    def _carry_out(self, coordinator: Coordinator, step: Step) -> bool:
        if step.endpoints:
            key = f"{coordinator.plan.keys}/{ENDPOINTS_KEY}"
            persist(lambda: self._keys.set(key, step.endpoints.encode()), self._leaving)
        if step.commit and not self._commit(coordinator.plan):
            return False
        self._post(step.orders)
        return True

    def _post(self, orders: dict[str, Order]) -> None:
        messages = [
            (wire.orders_box(node_id), wire.encode(self._me, order)) for node_id, order in orders.items()
        ]
        persist(lambda: self._boxes.post(messages), self._leaving)

    def _resign(self, coordinator: Coordinator) -> None:
        self._leaving.set()
        with contextlib.suppress(StoreError):  # then a successor takes over after the node timeout
            wire.vacate(self._keys, self._lead)
            if coordinator.plan.phase == "done":
                purge(self._keys.prefixed(coordinator.plan.run))
            else:
                self._post(coordinator.resign())
