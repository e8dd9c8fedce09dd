"""A server's connections: accepting them, the handshake, and moving frames. Its owner runs the loop."""

from __future__ import annotations

import errno
import hmac
import os
import select
import socket
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, Protocol

from dlaunch.store.connection import READ_BYTES, SEND_FLAGS, configure_socket
from dlaunch.store.errors import ProtocolError
from dlaunch.store.tcp import protocol
from dlaunch.store.tcp.protocol import CHANNEL_SHIFT, Code
from dlaunch.store.tcp.session import Reply, Session

HANDSHAKE_SECONDS = 10.0
_BACKLOG = 65535  # the kernel lowers it to somaxconn
_ACCEPTS_PER_TURN = 64
_ACCEPT_PAUSE = 0.1
# When descriptors run out, a client that has had this long to prove the token makes room.
_EVICTION_SECONDS = 1.0
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Machine(Protocol):
    """What answers the requests, by adding to `replies`."""

    replies: list[Reply]

    def attach(self, name: bytes, now: float) -> Session[Any]: ...

    def detach(self, session: Session[Any], now: float) -> None: ...

    def request(
        self, session: Session[Any], code: int, sequence: int, fields: list[bytes], now: float
    ) -> None: ...


class Poll(Protocol):
    """As `select.poll`. Whoever waits in it calls `Clients.handle`."""

    def register(self, sock: socket.socket, events: int, /) -> None: ...

    def modify(self, sock: socket.socket, events: int, /) -> None: ...

    def unregister(self, sock: socket.socket, /) -> None: ...


class _Client:
    __slots__ = ("channels", "greeted", "nonce", "parser", "session", "socket", "unsent")

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.parser = protocol.Parser()
        self.nonce = os.urandom(protocol.NONCE_BYTES)
        self.greeted = False
        self.session: Session[Any] | None = None  # None until it has proved the token
        self.channels: dict[int, Session[Any]] = {}  # of a relay
        self.unsent: deque[memoryview] | None = None


class Clients:
    """It takes over `listener`, a bound socket. An empty `token` admits anyone."""

    def __init__(
        self,
        listener: socket.socket,
        token: str,
        machine: Machine,
        poll: Poll,
        on_admitted: Callable[[socket.socket], None] | None = None,
        mark: bytes = b"",
    ) -> None:
        self._listener, self._token, self._machine, self._poll = listener, token, machine, poll
        self._on_admitted = on_admitted
        self._instance = mark + os.urandom(protocol.NONCE_BYTES)
        self._clients: dict[int, _Client] = {}  # by descriptor
        self._unauthenticated: OrderedDict[_Client, float] = OrderedDict()  # with their times of arrival
        self._authenticated: dict[bytes, _Client] = {}  # by session
        self._accept_again: float | None = None
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        poll.register(listener, select.POLLIN)

    @property
    def count(self) -> int:
        return len(self._clients)

    @property
    def any_is_admitted(self) -> bool:
        return bool(self._authenticated)

    def handle(self, descriptor: int) -> None:
        """It is ready."""
        if not (client := self._clients.get(descriptor)):
            if descriptor == self._listener.fileno():
                self._accept()
            return
        try:
            if client.unsent:
                self._send_rest(client, client.unsent)
            elif not (session := client.session):
                self._read_proof(client)
            elif not (data := client.socket.recv(READ_BYTES)):
                raise EOFError
            elif session.is_relay:
                self._read_channels(client, session.name, data)
            elif frame := client.parser.sole_frame(data):
                code, sequence, fields = frame
                self._machine.request(session, code, sequence, fields, time.monotonic())
        except BlockingIOError:
            pass
        except (OSError, EOFError, ProtocolError, MemoryError):
            self._drop(client)
        if self._machine.replies:
            self.send_replies()

    def send_replies(self) -> None:
        """Those for one relay leave together."""
        replies, together = self._machine.replies.copy(), dict[_Client, list[bytes]]()
        self._machine.replies.clear()
        for session, code, fields in replies:
            if client := self._authenticated.get(session.name):
                pieces = protocol.encode(code, session.sequence, fields)
                if len(client.channels) > 1:
                    together.setdefault(client, []).extend(pieces)
                else:
                    self._send(client, pieces)
        for client, pieces in together.items():
            self._send(client, protocol.join_small(pieces) if len(pieces) > 1 else pieces)

    def run_timers(self, now: float) -> float | None:
        """Do what is due, and return when the next thing is."""
        if not self._unauthenticated and self._accept_again is None:
            return None
        oldest = self._drop_unauthenticated(now - HANDSHAKE_SECONDS)
        if self._accept_again is not None and now >= self._accept_again:
            self._accept_again = None
            self._poll.register(self._listener, select.POLLIN)
        return earliest(None if oldest is None else oldest + HANDSHAKE_SECONDS, self._accept_again)

    def close(self) -> None:
        for client in self._clients.values():
            client.socket.close()
        self._listener.close()

    def _read_channels(self, client: _Client, name: bytes, data: bytes) -> None:
        now = time.monotonic()
        for code, sequence, fields in client.parser.frames(data):
            channel = sequence >> CHANNEL_SHIFT
            if not (session := client.channels.get(channel)):
                session = client.channels[channel] = self._machine.attach(b"%s%d" % (name, channel), now)
                self._authenticated[session.name] = client
            self._machine.request(session, code, sequence, fields, now)

    def _drop_unauthenticated(self, arrived_by: float) -> float | None:
        """Returns when the oldest of those left arrived."""
        while self._unauthenticated:
            client, arrival = next(iter(self._unauthenticated.items()))
            if arrival > arrived_by:
                return arrival
            self._drop(client)
        return None

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            now = time.monotonic()
            try:
                connection = self._listener.accept()[0]
            except OSError as error:
                if error.errno in _EXHAUSTED:  # the listener stays readable, so look away or we spin
                    self._drop_unauthenticated(now - _EVICTION_SECONDS)
                    self._poll.unregister(self._listener)
                    self._accept_again = now + _ACCEPT_PAUSE
                return
            client = _Client(connection)
            try:
                configure_socket(connection)
                self._poll.register(connection, select.POLLIN)
            except OSError:
                connection.close()
                continue
            self._clients[connection.fileno()] = client
            self._unauthenticated[client] = now
            challenge = (self._instance, client.nonce, b"%d" % bool(self._token))
            frame = protocol.encode(Code.CHALLENGE, protocol.REVISION, challenge)[0]
            self._send(client, [protocol.greeting() + frame])

    def _read_proof(self, client: _Client) -> None:
        if not (data := client.socket.recv(protocol.HANDSHAKE_FRAME_BYTES)):
            raise EOFError
        client.parser.feed(data)
        if not client.greeted:
            version = client.parser.version()
            if version is None:
                return
            if version != protocol.VERSION:
                raise ProtocolError("another version")  # it has our greeting, and will name both
            client.greeted = True
        frame = client.parser.frame()
        if frame is None:
            return
        code, _, fields = frame
        if code != Code.PROOF or [len(field) for field in fields[:-1]] != [protocol.NONCE_BYTES] * 2:
            raise ProtocolError("not a proof")
        nonce, name, proof = fields
        context = (self._instance, client.nonce, nonce, name)
        if not hmac.compare_digest(proof, protocol.proof(self._token, b"client", *context)):
            self._send(client, protocol.encode(Code.DENIED, 0, ()))
            raise ProtocolError("a wrong token")
        if earlier := self._authenticated.get(name):
            self._drop(earlier)  # a request still on its way there must not be applied after its repeat
        del self._unauthenticated[client]
        self._authenticated[name] = client
        client.session = self._machine.attach(name, time.monotonic())
        client.parser.limit = protocol.REQUEST_FRAME_BYTES
        if self._on_admitted:
            self._on_admitted(client.socket)
        self._send(
            client, protocol.encode(Code.WELCOME, 0, [protocol.proof(self._token, b"server", *context)])
        )

    def _send(self, client: _Client, pieces: list[bytes]) -> None:
        if client.unsent:  # for another of its channels
            client.unsent.extend(map(memoryview, pieces))
            return
        try:
            sent = client.socket.send(pieces[0], SEND_FLAGS)
        except BlockingIOError:
            sent = 0
        except OSError:
            self._drop(client)
            return
        if len(pieces) > 1 or sent < len(pieces[0]):
            # We stop reading from a client that is slow to read, so each session holds one reply at most.
            client.unsent = deque(memoryview(piece) for piece in pieces)
            client.unsent[0] = client.unsent[0][sent:]
            self._poll.modify(client.socket, select.POLLOUT)

    def _send_rest(self, client: _Client, unsent: deque[memoryview]) -> None:
        unsent[0] = unsent[0][client.socket.send(unsent[0], SEND_FLAGS) :]
        if not unsent[0]:
            unsent.popleft()
        if not unsent:
            client.unsent = None
            self._poll.modify(client.socket, select.POLLIN)

    def _drop(self, client: _Client) -> None:
        if not self._clients.pop(client.socket.fileno(), None):
            return
        self._poll.unregister(client.socket)
        client.socket.close()
        if client.session:
            for session in (client.session, *client.channels.values()):
                del self._authenticated[session.name]
                self._machine.detach(session, time.monotonic())
        else:
            del self._unauthenticated[client]


def earliest(*deadlines: float | None) -> float | None:
    return min((deadline for deadline in deadlines if deadline is not None), default=None)
