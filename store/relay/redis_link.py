"""The link to Redis: one thread makes the requests in turn, and one waits for all that are blocked."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import queue
import random
import threading
import time
from collections.abc import Callable, Collection, Sequence

from dlaunch.store import limits
from dlaunch.store.address import RedisSettings, StoreAddress
from dlaunch.store.backend import Missing
from dlaunch.store.errors import StoreError
from dlaunch.store.redis.listening import Bell, ListeningBackend, Party
from dlaunch.store.relay.link import Link, Request, refusal
from dlaunch.store.tcp import protocol
from dlaunch.store.tcp.protocol import Code

_PAUSE_AFTER_ERROR = 0.2


class RedisLink(Link):
    _backend: ListeningBackend  # once connected

    def __init__(self, address: StoreAddress, settings: RedisSettings) -> None:
        self._loop, self._closed = asyncio.get_running_loop(), threading.Event()
        self._work: queue.SimpleQueue[tuple[Request, Callable[[Request], None]] | None] = queue.SimpleQueue()
        self._open: dict[Request, Party | None] = {}  # only the first thread uses it
        # The threads share these.
        self._changed = threading.Condition()
        self._parked: dict[Request, Bell] = {}
        self._listening_to: Collection[bytes] = ()
        self._start(functools.partial(self._run, address, settings))

    def submit(self, request: Request) -> None:
        self._work.put((request, self._begin))

    def withdraw(self, request: Request, ranks: Collection[int] = ()) -> None:
        self._work.put((request, functools.partial(self._leave, ranks) if ranks else self._forget))

    def call_roll(self, request: Request) -> None:
        self._work.put((request, lambda _: self._backend.call_roll(request.fields[0])))

    def close(self) -> None:
        self._closed.set()
        self._work.put(None)
        with self._changed:
            self._changed.notify()
        if hasattr(self, "_backend"):
            self._backend.close()

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._post(self._loop.call_exception_handler, {"message": str(error), "exception": error})

        threading.Thread(target=run, name="dlaunch-relay-redis", daemon=True).start()

    def _post(self, callback: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            if not self._closed.is_set():
                self._loop.call_soon_threadsafe(callback, *arguments)

    # The thread that makes requests

    def _run(self, address: StoreAddress, settings: RedisSettings) -> None:
        with contextlib.ExitStack() as stack:
            while not self._closed.is_set() and (work := self._work.get()):
                request, step = work
                try:
                    if not hasattr(self, "_backend"):
                        self._backend = ListeningBackend(address, settings, limits.SESSION_SECONDS)
                        stack.callback(self._backend.close)
                        self._start(self._listen)
                    if step == self._begin or request in self._open:
                        step(request)
                except StoreError as error:
                    self._conclude(request, *refusal(error))

    def _begin(self, request: Request) -> None:
        self._open[request] = self._backend.party(*request.fields) if request.ranks else None
        self._advance(request)

    def _advance(self, request: Request) -> None:
        if party := self._open[request]:
            if not (waiting := party.arrive(request.ranks)):
                self._conclude(request, Code.OK, ())
                return
            self._park(request, waiting)
            if party.is_called:
                self._post(request.on_reply, Code.CALLED, ())
        elif request.code in (Code.GET, Code.WAIT):
            self._read(request)
        else:
            self._conclude(request, *self._perform(request.code, request.fields))

    def _read(self, request: Request) -> None:
        keys = request.fields
        read = self._backend.get if request.code == Code.GET else self._backend.wait
        while True:
            request.as_of = time.monotonic()
            try:
                return self._conclude(request, Code.OK, read(keys, 0) or ())
            except Missing as missing:
                absent = missing.numbers
            if not request.waits:
                return self._conclude(request, Code.MISSING, _as_gaps(absent))
            # In whatever order n keys come, listening for one at random takes about log n rounds.
            if bell := self._backend.listen(keys[random.choice(absent)]):
                return self._park(request, bell)

    def _perform(self, code: int, fields: Sequence[bytes]) -> tuple[int, Sequence[bytes]]:
        backend, (key, *rest) = self._backend, fields
        match code:
            case Code.SET:
                backend.set(key, *rest)
            case Code.APPEND:
                backend.append(key, *rest)
            case Code.ADD:
                return Code.OK, [b"%d" % backend.add(key, int(rest[0]))]
            case Code.DELETE:
                return Code.OK, [b"%d" % backend.delete(key)]
            case Code.KEYS:
                return Code.OK, backend.keys(key)
            case Code.COMPARE_SET:
                present = backend.compare_set(key, rest[1] if rest[1:] else None, rest[0])
                if present != rest[0]:
                    return Code.DIFFERS, [] if present is None else [present]
        return Code.OK, ()

    def _leave(self, ranks: Collection[int], request: Request) -> None:
        party = self._open[request]
        assert party, "only a barrier has ranks"
        if (missing := party.leave(ranks)) is None:
            self._conclude(request, Code.OK, ())
            return
        request.ranks = set(request.ranks).difference(ranks)
        self._post(request.on_reply, Code.LEFT, [protocol.encode_ranks(ranks), *_as_gaps(missing)])
        if not request.ranks:
            self._forget(request)

    def _conclude(self, request: Request, code: int, fields: Sequence[bytes]) -> None:
        self._forget(request)
        self._post(request.on_reply, code, fields)

    def _forget(self, request: Request) -> None:
        if party := self._open.pop(request, None):
            party.close()
        with self._changed:
            self._parked.pop(request, None)

    def _park(self, request: Request, bell: Bell) -> None:
        with self._changed:
            self._parked[request] = bell
            self._changed.notify()
            is_deaf = bool(self._listening_to) and bell.stream not in self._listening_to
        if is_deaf:
            self._backend.interrupt_listening()

    # The thread that waits

    def _listen(self) -> None:
        renew_at = time.monotonic() + self._backend.round_seconds
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._parked or self._closed.is_set())
                if self._closed.is_set():
                    return
                positions = dict(reversed(self._parked.values()))  # the earliest in each stream
                self._listening_to = positions
            try:
                rung = self._backend.await_bells(positions, renew_at)
            except StoreError:  # the requests find out for themselves
                self._closed.wait(_PAUSE_AFTER_ERROR)
                rung = None
            if rung is None:
                renew_at = time.monotonic() + self._backend.round_seconds
            with self._changed:
                self._listening_to = ()
                for request, bell in list(self._parked.items()):
                    if rung is None or bell.stream in rung:
                        del self._parked[request]
                        self._work.put((request, self._advance))


def _as_gaps(missing: Sequence[int]) -> list[bytes]:
    return [b"%d" % edge for number in missing for edge in (number, number + 1)]
