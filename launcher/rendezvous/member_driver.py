"""A member's traffic with the store, on threads, since the store's calls block."""

from __future__ import annotations

import contextlib
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from dlaunch.launcher.errors import EXIT_LAUNCHER, EXIT_USAGE, RequestError
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rendezvous import failures, wire
from dlaunch.launcher.rendezvous.clock import Clock
from dlaunch.launcher.rendezvous.coordinator_driver import CoordinatorDriver
from dlaunch.launcher.rendezvous.member_messages import (
    Connected,
    Elect,
    MemberInput,
    Reconnect,
    Send,
    StatusStored,
    StoreFailed,
    StoreReset,
    StoreTrouble,
)
from dlaunch.launcher.rendezvous.messages import Node, Order, RendezvousConfig
from dlaunch.store import Store, StoreDenied, StoreError, StoreUnavailable
from dlaunch.store.errors import WritesLost
from dlaunch.store.retry import persist

_LEAVE_PATIENCE = 3.0
_log = logging.getLogger("dlaunch.member")

# Makes one try at reaching the store. Returns the job's part of it, and the node with its addresses.
Opener = Callable[[Node], tuple[Store, Node]]


@dataclass
class StoreTraffic:
    """Of the node's statuses. Only the thread that sends them writes here."""

    stored: int = 0
    seconds: float = 0.0  # that those took
    stored_at: float = 0.0  # by time.monotonic()
    errors: int = 0


@dataclass
class _Link:
    """To one instance of the job's keys."""

    store: Store
    instance: bytes
    leading: tuple[CoordinatorDriver, threading.Thread] | None = None
    is_reset: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class MemberDriver:
    """`post` gets what the member must hear, or an exception that is a bug. It is called from any thread.

    So is `on_query`, with the node's other messages.
    """

    def __init__(
        self,
        config: RendezvousConfig,
        node: Node,
        opener: Opener,
        post: Callable[[MemberInput | Exception], None],
        on_query: Callable[[bytes], None] = lambda data: None,
    ) -> None:
        self._on_query = on_query
        self._config, self._node, self._opener, self._post = config, node, opener, post
        self._requests: queue.SimpleQueue[Send | Elect | Reconnect | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._in_touch = False
        self._link: _Link | None = None
        self.traffic = StoreTraffic()
        self._sender = self._spawn(self._send)

    def perform(self, request: Send | Elect | Reconnect) -> None:
        self._requests.put(request)

    def close(self, *, store_is_lost: bool = False) -> None:
        """Deliver the last status, hand the lead on, and disconnect. It blocks."""
        self._requests.put(None)
        if self._in_touch and not store_is_lost:  # a request that is under way may not have timed out yet
            self._sender.join(_LEAVE_PATIENCE)
        self._closed.set()
        if link := self._link:
            link.store.close()

    def _spawn(self, work: Callable[[], None], link: _Link | None = None) -> threading.Thread:
        thread = threading.Thread(
            target=self._guard, args=(work, link), name="dlaunch-rendezvous", daemon=True
        )
        thread.start()
        return thread

    def _guard(self, work: Callable[[], None], link: _Link | None) -> None:
        try:
            work()
        except (StoreError, RequestError) as error:
            if link and isinstance(error, StoreUnavailable) and error.reason == "gone":
                explain = (
                    failures.store_rolled_back if isinstance(error, WritesLost) else failures.store_stopped
                )
                self._reset(link, explain(self._node))
            elif not (link and link.is_reset):
                self._in_touch = False
                self._post(StoreFailed(self._explain(error)))
        except Exception as error:
            self._post(error)

    def _explain(self, error: StoreError | RequestError) -> Failure:
        if self._link is None or isinstance(error, StoreDenied):
            code = EXIT_USAGE if isinstance(error, RequestError) else EXIT_LAUNCHER
            return Failure("startup", str(error), code, self._node.host, retry=False)
        return failures.store_lost(self._node, str(error))

    def _reset(self, link: _Link, failure: Failure) -> None:
        """Any of its threads may find out. The member hears of it once, and then no more of that link."""
        with link.lock:
            if not link.is_reset:
                link.is_reset, self._in_touch = True, False
                self._post(StoreReset(failure))

    def _tell(self, link: _Link, event: MemberInput) -> None:
        with link.lock:
            if not link.is_reset:
                self._post(event)

    def _connect(self) -> _Link:
        if old := self._link:
            self._link = None
            old.store.close()
        self._link = link = persist(self._open, self._closed)
        self._post(Connected(self._node))
        self._spawn(lambda: self._receive(link), link)
        return link

    def _open(self) -> _Link:
        try:
            with contextlib.ExitStack() as undo:
                store, self._node = self._opener(self._node)
                link = _Link(store, wire.join_instance(undo.enter_context(store)))
                undo.pop_all()
                return link
        except StoreUnavailable as error:
            self.traffic.errors += 1
            self._post(StoreTrouble(str(error)))
            raise StoreUnavailable(str(error)) from None  # never "gone": the next try is a new connection

    def _send(self) -> None:
        link = self._connect()
        while request := self._requests.get():
            if isinstance(request, Reconnect):
                link = self._connect()
            elif not link.is_reset:
                self._guard(functools.partial(self._request, link, request), link)
        if link.leading:
            with contextlib.suppress(StoreError):
                link.leading[0].leave()
            link.leading[1].join(_LEAVE_PATIENCE)

    def _request(self, link: _Link, request: Send | Elect) -> None:
        if isinstance(request, Elect):
            self._elect(link, request)
            return
        traffic, began = self.traffic, time.monotonic()
        try:
            wire.send_status(link.store, request.leader, request.status)
        except StoreUnavailable as error:
            traffic.errors += 1
            if error.reason == "gone":
                raise
            self._in_touch = False
            self._tell(link, StoreTrouble(str(error)))
        else:
            traffic.stored_at = time.monotonic()
            traffic.stored, traffic.seconds = traffic.stored + 1, traffic.seconds + traffic.stored_at - began
            self._in_touch = True
            self._tell(link, StatusStored())

    def _elect(self, link: _Link, request: Elect) -> None:
        me = self._node
        leader = persist(
            lambda: wire.elect_in(link.store, link.instance, me.id, request.silent), self._closed
        )
        if leader is None:
            self._reset(link, failures.store_emptied(me))
            return
        is_ours = leader.leader == me.id
        _log.debug("election: %s leads in epoch %d", "this node" if is_ours else leader.leader, leader.epoch)
        if is_ours and not (link.leading and link.leading[0].leader == leader):
            clock = Clock(self._config.heartbeat_interval)
            driver = CoordinatorDriver(link.store, self._config, me, leader, request, clock)
            link.leading = driver, self._spawn(driver.run, link)
        self._tell(link, leader)

    def _receive(self, link: _Link) -> None:
        for data in wire.listen(link.store, wire.orders_box(self._node.id), self._closed):
            if message := wire.decode(Order, data):
                self._tell(link, message)
            else:
                self._on_query(data)
