"""Drives the coordinator, on a thread of the agent that was elected."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import threading
from collections.abc import Sequence

from dlaunch.launcher import codec
from dlaunch.launcher.rendezvous import wire
from dlaunch.launcher.rendezvous.clock import Clock
from dlaunch.launcher.rendezvous.coordinator import Coordinator
from dlaunch.launcher.rendezvous.member_messages import Elect
from dlaunch.launcher.rendezvous.messages import (
    LeaderRecord,
    Node,
    Order,
    RendezvousConfig,
    Status,
    VersionMismatch,
)
from dlaunch.launcher.rendezvous.phases import Decision
from dlaunch.launcher.rendezvous.state import JobState
from dlaunch.store import Store, StoreError
from dlaunch.store.housekeeping import purge, purge_batch
from dlaunch.store.mailbox import Mailboxes
from dlaunch.store.retry import persist

# A large job's statuses gather for a moment, since a turn costs more than a status: 60 ms for 12,500 nodes.
_PAUSE_PER_NODE, _SHORTEST_PAUSE = 5e-6, 0.001
_ORDERS_PER_POST = 500  # each may hold a traceback, and a request's size has a limit
_log = logging.getLogger("dlaunch.coordinator")


class CoordinatorDriver:
    """`run` is the only method that waits for messages or time."""

    def __init__(
        self,
        store: Store,
        config: RendezvousConfig,
        me: Node,
        leader: LeaderRecord,
        election: Elect,
        clock: Clock,
    ) -> None:
        self._store, self._config, self._me, self.leader, self._election = store, config, me, leader, election
        self._boxes = Mailboxes(store)
        self._inbox = wire.statuses_box(leader)
        self._clock = clock
        self._next_check = clock.now() + config.heartbeat_interval
        self._leaving = threading.Event()
        self._committed: bytes | None = None
        self._instance: bytes | None = None
        self._ended: list[str] = []  # as the state last had them
        self._to_free: list[str] = []
        # A node that waits for the others sends the same bytes each time.
        self._repeated: dict[bytes, Status | VersionMismatch | None] = {}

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
            if (pause := min(patience, coordinator.size * _PAUSE_PER_NODE)) >= _SHORTEST_PAUSE:
                self._leaving.wait(pause)
                patience -= pause
            cursor, messages = self._receive(cursor, patience)
            patience = self.turn(coordinator, messages)

    def turn(self, coordinator: Coordinator, messages: Sequence[bytes]) -> float | None:
        """Act on these messages. Returns how long to wait for more, or None once the lead has ended."""
        now = self._clock.now()
        for data in messages:
            message = self._repeated.get(data) or wire.decode(Status, data)
            if coordinator.state.attempt < 0 and len(self._repeated) <= 2 * coordinator.size:
                self._repeated[data] = message
            if isinstance(message, Status):
                coordinator.receive(message, now)
            elif isinstance(message, VersionMismatch):
                coordinator.receive_mismatch(message, now)
        if self._is_deposed(now) or not self._perform(coordinator, coordinator.step(now)):
            # Without a successor, the store has lost or undone our writes. The election tells each node so.
            if (
                persist(lambda: wire.read_leader_record(self._store), self._leaving).epoch
                <= self.leader.epoch
            ):
                persist(lambda: wire.end_instance(self._store, self._instance), self._leaving)
            self._post(coordinator.resign())
            return None
        # A deadline that passed while the store was busy must not be skipped.
        due, now = coordinator.deadline(now), self._clock.now()
        if coordinator.is_finished(now) or (self._leaving.is_set() and coordinator.state.phase != "done"):
            self._resign(coordinator)
            return None
        return 0.0 if self._to_free else max(0.0, due - now)

    def _is_deposed(self, now: float) -> bool:
        """With nothing to commit we would never find out, and would keep our nodes from the successor."""
        if now < self._next_check:
            return False
        self._next_check = now + self._config.heartbeat_interval
        return self._read(wire.STATE_KEY) != self._committed or not self._holds_lead()

    def _holds_lead(self) -> bool:
        return self._read(wire.LEADER_KEY) == codec.dumps(self.leader)

    def _read(self, key: str) -> bytes | None:
        return persist(lambda: wire.read(self._store, key), self._leaving)

    def _receive(self, cursor: str, timeout: float) -> tuple[str, list[bytes]]:
        return persist(lambda: self._boxes.receive(self._inbox, cursor, timeout), self._leaving)

    def take_over(self) -> Coordinator | None:
        """The predecessor may still be writing: read its state until our first commit sticks."""
        self._instance = persist(lambda: wire.renew_instance(self._store), self._leaving)
        while True:
            self._committed = self._read(wire.STATE_KEY)
            found = wire.decode(JobState, self._committed)
            state = found if isinstance(found, JobState) else None
            now = self._clock.now()
            coordinator = Coordinator(
                self._config, self._me, self.leader.epoch, os.urandom(4).hex(), state, now
            )
            if lost := self._election.lost_leader(self.leader):
                coordinator.presume_lost(lost, now, self._election.failure)
            if not self._holds_lead():
                return None
            if self._commit(coordinator.state):
                return coordinator

    def _commit(self, state: JobState) -> bool:
        encoded = wire.encode(self._me, state)
        if encoded == self._committed:
            return True
        stored = persist(
            lambda: self._store.compare_set(wire.STATE_KEY, self._committed, encoded), self._leaving
        )
        self._committed = encoded
        _log.debug("commits %s" if stored == encoded else "is deposed, and cannot commit %s", state)
        return stored == encoded

    def _perform(self, coordinator: Coordinator, decision: Decision) -> bool:
        store = self._store.prefixed(coordinator.state.key_prefix) if decision.values else self._store
        for key in filter(decision.values.get, decision.values):
            persist(functools.partial(store.set, key, decision.values[key]), self._leaving)
        if decision.commit and not self._commit(coordinator.state):
            return False
        self._free_some(coordinator.state)
        self._post(decision.orders)
        return True

    def _free_some(self, state: JobState) -> None:
        """One batch a turn, so that no order waits. The first gives the room to the next attempt."""
        if state.ended != self._ended:
            self._ended, self._to_free = state.ended, list(dict.fromkeys([*state.ended, *self._to_free]))
        if self._to_free:
            store = self._store.prefixed(self._to_free[0])
            if not persist(lambda: purge_batch(store), self._leaving):
                del self._to_free[0]

    def _post(self, orders: dict[str, Order]) -> None:
        messages = []
        for order, alike in itertools.groupby(orders, orders.__getitem__):
            encoded = wire.encode(self._me, order)
            messages += [(wire.orders_box(node_id), encoded) for node_id in alike]
        for first in range(0, len(messages), _ORDERS_PER_POST):
            persist(
                functools.partial(self._boxes.post, messages[first : first + _ORDERS_PER_POST]), self._leaving
            )

    def _resign(self, coordinator: Coordinator) -> None:
        self._leaving.set()
        with contextlib.suppress(StoreError):  # then a successor takes over after the node timeout
            wire.vacate(self._store, self.leader)
            if coordinator.state.phase == "done":
                for prefix in [coordinator.state.run, *self._to_free]:
                    purge(self._store.prefixed(prefix))
            else:
                self._post(coordinator.resign())
