"""Drives the member on the agent's event loop, with threads for the calls that block on the store."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable

from dlaunch.launcher.errors import EXIT_LAUNCHER, EXIT_USAGE, UsageError
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.rendezvous import failures, wire
from dlaunch.launcher.rendezvous.clock import Clock
from dlaunch.launcher.rendezvous.leading import Leadership, persist
from dlaunch.launcher.rendezvous.member import Action, Elect, Finish, Member, Send
from dlaunch.launcher.rendezvous.messages import Node, Order, RendezvousConfig, VersionMismatch
from dlaunch.store import Store, StoreDenied, StoreError, StoreUnavailable
from dlaunch.store.mailbox import Mailboxes

_RECONNECT_PAUSE = 0.2
_ORDERS_WAIT = 60.0
_LEAVE_PATIENCE = 3.0

# Makes one try at reaching the store. Returns the job's keys, and the node with its addresses filled in.
Opener = Callable[[Node], tuple[Store, Node]]


class Participant:
    """`act` gets every action that does not concern the store."""

    def __init__(
        self,
        rules: RendezvousConfig,
        node: Node,
        ports: list[int],
        opener: Opener,
        act: Callable[[Action], None],
    ) -> None:
        self._rules, self._node, self._opener, self._act = rules, node, opener, act
        self._loop = asyncio.get_running_loop()
        self._clock = Clock(rules.heartbeat_interval)
        self._member = Member(rules, node, ports, self._clock.now())
        self._requests: queue.SimpleQueue[Send | Elect | asyncio.Event] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._leadership: tuple[int, Leadership, threading.Thread] | None = None
        self._out_of_touch = True
        self.keys: Store | None = None
        self._spawn(self._talk)
        self._loop.call_soon(self.tell, lambda member, now: None)

    def tell(self, event: Callable[[Member, float], None]) -> None:
        """Apply an event to the member, and carry out what follows."""
        now = self._clock.now()
        event(self._member, now)
        actions = self._member.step(now)
        if self._timer:
            self._timer.cancel()
        if not self._closed.is_set():
            self._timer = self._loop.call_later(self._member.deadline(now) - now, self.tell, lambda *_: None)
        for action in actions:
            if isinstance(action, Send | Elect):
                self._requests.put(action)
                continue
            if isinstance(action, Finish) and (cause := action.outcome.cause) and cause.kind == "store-lost":
                self._out_of_touch = True  # the request that is under way may not have timed out yet
            self._act(action)

    async def close(self) -> None:
        """Deliver the last status, hand the lead on, and disconnect."""
        left = asyncio.Event()
        self._requests.put(left)
        if not self._out_of_touch:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(left.wait(), _LEAVE_PATIENCE)
        self._closed.set()
        if self.keys:
            self.keys.close()

    # On threads

    def _spawn(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except (StoreError, UsageError) as error:
                self._out_of_touch = True
                failure = self._explain(error)
                self._post(lambda member, now: member.give_up(failure))
            except Exception as error:  # a bug: end the job rather than leave it waiting
                context = {"message": "a rendezvous thread failed", "exception": error}
                self._call(self._loop.call_exception_handler, context)

        thread = threading.Thread(target=guarded, name="dlaunch-rendezvous", daemon=True)
        thread.start()
        return thread

    def _explain(self, error: StoreError | UsageError) -> Failure:
        host = self._node.host
        if self.keys is None or isinstance(error, StoreDenied):
            code = EXIT_USAGE if isinstance(error, UsageError) else EXIT_LAUNCHER
            return Failure("startup", str(error), code, host, retry=False)
        return failures.store_lost(self._node, str(error))

    def _call(self, callback: Callable[..., object], *arguments: object) -> None:
        if not self._closed.is_set():
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(callback, *arguments)

    def _post(self, event: Callable[[Member, float], None]) -> None:
        self._call(self.tell, event)

    def _report_trouble(self, error: StoreUnavailable) -> None:
        self._out_of_touch = True
        self._post(lambda member, now: member.store_trouble(str(error)))

    def _connect(self) -> Store | None:
        while not self._closed.is_set():
            try:
                self.keys, self._node = self._opener(self._node)
            except StoreUnavailable as error:
                self._report_trouble(error)
                self._closed.wait(_RECONNECT_PAUSE)
                continue
            self._post(lambda member, now: member.connected(self._node))
            return self.keys
        return None

    def _talk(self) -> None:
        if (keys := self._connect()) is None:
            return
        boxes = Mailboxes(keys)
        self._spawn(lambda: self._listen(boxes))
        while not isinstance(request := self._requests.get(), asyncio.Event):
            if isinstance(request, Elect):
                self._elect(keys, request)
                continue
            try:
                boxes.post([(wire.statuses_box(request.lead), wire.encode(self._node, request.status))])
            except StoreUnavailable as error:
                if error.reason == "gone":
                    raise
                self._report_trouble(error)
            else:
                self._out_of_touch = False
                self._post(lambda member, now: member.stored(now))
        if self._leadership:
            with contextlib.suppress(StoreError):
                self._leadership[1].leave()
            self._leadership[2].join(_LEAVE_PATIENCE)
        self._call(request.set)

    def _elect(self, keys: Store, request: Elect) -> None:
        lead = persist(lambda: wire.elect(keys, self._node.id, request.silent), self._closed)
        leading = self._leadership is not None and self._leadership[0] == lead.epoch
        if lead.leader == self._node.id and not leading:
            lost, clock = request.lost_leader(lead), Clock(self._rules.heartbeat_interval)
            leadership = Leadership(keys, self._rules, self._node, lead, lost, clock)
            self._leadership = (lead.epoch, leadership, self._spawn(leadership.run))
        self._post(lambda member, now: member.elected(lead, now))

    def _listen(self, boxes: Mailboxes) -> None:
        box, cursor = wire.orders_box(self._node.id), ""
        while True:
            cursor, messages = persist(lambda: boxes.receive(box, cursor, _ORDERS_WAIT), self._closed)  # noqa: B023
            for data in messages:
                self._deliver(wire.decode(Order, data))

    def _deliver(self, message: Order | VersionMismatch | None) -> None:
        if isinstance(message, Order):
            self._post(lambda member, now: member.receive(message, now))
        elif isinstance(message, VersionMismatch):
            conflict = failures.protocol_conflict(self._node.host, message)
            self._post(lambda member, now: member.end(Outcome(conflict)))
