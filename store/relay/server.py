"""The relay as a TCP store to its ranks, on the relay's event loop."""

from __future__ import annotations

import asyncio
import functools
import select
import socket
import time
from collections.abc import Callable, Sequence

from dlaunch.store.errors import ProtocolError, StoreError
from dlaunch.store.relay.call import Call
from dlaunch.store.relay.caller import Caller
from dlaunch.store.relay.link import refusal
from dlaunch.store.relay.relay import Relay
from dlaunch.store.tcp.clients import Clients
from dlaunch.store.tcp.protocol import WAITING, Code, Frame, decode_timeout
from dlaunch.store.tcp.session import Reply, Session, Sessions

_READS = (Code.GET, Code.WAIT, Code.KEYS)


class _Pending:
    __slots__ = ("call", "is_abandoned", "repeat")

    def __init__(self, call: Call) -> None:
        self.call = call
        self.is_abandoned = False  # its connection was lost
        self.repeat: Frame | None = None  # from the next connection. It awaits the outcome of the first try.


class RelayServer:
    """It takes over `listener`. A connection has one request under way, so no rank can crowd out another."""

    def __init__(self, relay: Relay, listener: socket.socket, token: str) -> None:
        self.replies: list[Reply] = []
        self._relay, self._loop = relay, asyncio.get_running_loop()
        self._sessions: Sessions[_Pending] = Sessions()
        self._listener, self._poll = listener.fileno(), _LoopPoll(self._on_ready)
        self._clients = Clients(listener, token, self, self._poll)
        self._timer: asyncio.TimerHandle | None = None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._poll.close()
        self._clients.close()

    def attach(self, name: bytes, now: float) -> Session[_Pending]:
        return self._sessions.attach(name, now)

    def detach(self, session: Session[_Pending], now: float) -> None:
        if pending := session.wait:
            pending.is_abandoned, pending.repeat = True, None
            self._relay.cancel(pending.call)
        self._sessions.detach(session, now)

    def request(
        self, session: Session[_Pending], code: int, sequence: int, fields: list[bytes], now: float
    ) -> None:
        if pending := session.wait:
            if pending.repeat or not pending.is_abandoned:
                raise ProtocolError("a request before the last was answered")
            pending.repeat = code, sequence, fields
            return
        session.sequence = sequence
        if sequence == session.applied:
            self.replies.append((session, Code.OK, session.applied_reply))
            return
        try:
            timeout = decode_timeout(fields.pop(0)) if code in WAITING else 0
            on_reply = functools.partial(self._on_reply, session)
            session.wait = _Pending(Call(Caller.of_session(session.name), code, fields, timeout, on_reply))
            self._relay.start(session.wait.call)
        except (StoreError, ValueError, IndexError) as error:
            session.wait = None
            self.replies.append((session, *refusal(StoreError(error))))

    def _on_reply(self, session: Session[_Pending], code: int, fields: Sequence[bytes]) -> None:
        pending, session.wait = session.wait, None
        assert pending, "a call gets one reply"
        if code == Code.OK and pending.call.code not in _READS:
            session.applied, session.applied_reply = session.sequence, fields
        if not pending.is_abandoned:
            self.replies.append((session, code, fields))
        elif pending.repeat:
            self.request(session, *pending.repeat, time.monotonic())
        self._clients.send_replies()

    def _on_ready(self, descriptor: int) -> None:
        self._relay.expect_flush()
        self._clients.handle(descriptor)
        self._relay.flush()
        if descriptor == self._listener:
            self._run_timers()

    def _run_timers(self) -> None:
        if self._timer:
            self._timer.cancel()
        due = self._clients.run_timers(now := time.monotonic())
        self._timer = None if due is None else self._loop.call_later(due - now, self._run_timers)


class _LoopPoll:
    def __init__(self, on_ready: Callable[[int], None]) -> None:
        self._loop, self._on_ready = asyncio.get_running_loop(), on_ready
        self._sockets: set[socket.socket] = set()

    def register(self, sock: socket.socket, events: int) -> None:
        watch = self._loop.add_reader if events == select.POLLIN else self._loop.add_writer
        watch(sock.fileno(), self._on_ready, sock.fileno())
        self._sockets.add(sock)

    def modify(self, sock: socket.socket, events: int) -> None:
        self.unregister(sock)
        self.register(sock, events)

    def unregister(self, sock: socket.socket) -> None:
        self._loop.remove_reader(sock.fileno())
        self._loop.remove_writer(sock.fileno())
        self._sockets.discard(sock)

    def close(self) -> None:
        for sock in list(self._sockets):
            self.unregister(sock)
