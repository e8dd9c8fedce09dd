"""A member's traffic with the store, on threads, since the store's calls block."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
from collections.abc import Callable

from dlaunch.launcher.errors import EXIT_LAUNCHER, EXIT_USAGE, RequestError
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rendezvous import failures, wire
from dlaunch.launcher.rendezvous.clock import Clock
from dlaunch.launcher.rendezvous.coordinator_driver import CoordinatorDriver
from dlaunch.launcher.rendezvous.member import (
    Connected,
    Elect,
    MemberInput,
    Reconnect,
    Send,
    StatusStored,
    StoreFailed,
    StoreTrouble,
)
from dlaunch.launcher.rendezvous.messages import Node, Order, RendezvousConfig
from dlaunch.store import Store, StoreDenied, StoreError, StoreUnavailable
from dlaunch.store.retry import persist

_LEAVE_PATIENCE = 3.0
_log = logging.getLogger("dlaunch.member")

# Makes one try at reaching the store. Returns the job's part of it, and the node with its addresses.
Opener = Callable[[Node], tuple[Store, Node]]


class MemberDriver:
    """`post` gets what the member must hear, or an exception that is a bug. It is called from any thread."""

    def __init__(
        self,
        config: RendezvousConfig,
        node: Node,
        opener: Opener,
        post: Callable[[MemberInput | Exception], None],
    ) -> None:
        self._config, self._node, self._opener, self._post = config, node, opener, post
        self._requests: queue.SimpleQueue[Send | Elect | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._leading: tuple[CoordinatorDriver, threading.Thread] | None = None
        self._in_touch = False
        self._store: Store | None = None
        self._sender = self._spawn(self._send)

    def perform(self, request: Send | Elect | Reconnect) -> None:
        if not isinstance(request, Reconnect):
            self._requests.put(request)

    def close(self, *, store_is_lost: bool = False) -> None:
        """Deliver the last status, hand the lead on, and disconnect. It blocks."""
        self._requests.put(None)
        if self._in_touch and not store_is_lost:  # a request that is under way may not have timed out yet
            self._sender.join(_LEAVE_PATIENCE)
        self._closed.set()
        if self._store:
            self._store.close()

    def _spawn(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except (StoreError, RequestError) as error:
                self._in_touch = False
                self._post(StoreFailed(self._explain(error)))
            except Exception as error:
                self._post(error)

        thread = threading.Thread(target=guarded, name="dlaunch-rendezvous", daemon=True)
        thread.start()
        return thread

    def _explain(self, error: StoreError | RequestError) -> Failure:
        if self._store is None or isinstance(error, StoreDenied):
            code = EXIT_USAGE if isinstance(error, RequestError) else EXIT_LAUNCHER
            return Failure("startup", str(error), code, self._node.host, retry=False)
        return failures.store_lost(self._node, str(error))

    def _connect(self) -> tuple[Store, Node]:
        try:
            return self._opener(self._node)
        except StoreUnavailable as error:
            self._post(StoreTrouble(str(error)))
            raise StoreUnavailable(str(error)) from None  # never "gone": the next try is a new connection

    def _send(self) -> None:
        store, self._node = persist(self._connect, self._closed)
        self._store = store
        self._post(Connected(self._node))
        self._spawn(lambda: self._receive(store))
        while request := self._requests.get():
            if isinstance(request, Elect):
                self._elect(store, request)
                continue
            try:
                wire.send_status(store, request.leader, request.status)
            except StoreUnavailable as error:
                if error.reason == "gone":
                    raise
                self._in_touch = False
                self._post(StoreTrouble(str(error)))
            else:
                self._in_touch = True
                self._post(StatusStored())
        if self._leading:
            with contextlib.suppress(StoreError):
                self._leading[0].leave()
            self._leading[1].join(_LEAVE_PATIENCE)

    def _elect(self, store: Store, request: Elect) -> None:
        leader = persist(lambda: wire.elect(store, self._node.id, request.silent), self._closed)
        is_ours = leader.leader == self._node.id
        _log.debug("election: %s leads in epoch %d", "this node" if is_ours else leader.leader, leader.epoch)
        if is_ours and not (self._leading and self._leading[0].leader == leader):
            clock = Clock(self._config.heartbeat_interval)
            driver = CoordinatorDriver(store, self._config, self._node, leader, request, clock)
            self._leading = driver, self._spawn(driver.run)
        self._post(leader)

    def _receive(self, store: Store) -> None:
        for data in wire.listen(store, wire.orders_box(self._node.id), self._closed):
            if message := wire.decode(Order, data):
                self._post(message)
