"""The TCP store's server: one thread that moves bytes between sockets and the `StateMachine`."""

from __future__ import annotations

import contextlib
import errno
import hmac
import os
import select
import socket
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import NamedTuple

from dlaunch.store import limits
from dlaunch.store.connection import LONGEST_POLL, READ_BYTES, SEND_FLAGS, configure_socket
from dlaunch.store.errors import ProtocolError, StoreError
from dlaunch.store.net import is_loopback
from dlaunch.store.store import encode_key
from dlaunch.store.tcp import protocol
from dlaunch.store.tcp.keyspace import Keyspace
from dlaunch.store.tcp.protocol import Code
from dlaunch.store.tcp.state_machine import Session, StateMachine

HANDSHAKE_SECONDS = 10.0
_BACKLOG = 65535  # the kernel lowers it to somaxconn
_ACCEPTS_PER_TURN = 64
_ACCEPT_PAUSE = 0.1
# When descriptors run out, a client that has had this long to prove the token makes room.
_EVICTION_SECONDS = 1.0
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class ServerUsage(NamedTuple):
    clients: int
    keys: int
    memory: int
    memory_limit: int


class _Client:
    __slots__ = ("greeted", "nonce", "parser", "session", "socket", "unsent")

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.parser = protocol.Parser()
        self.nonce = os.urandom(protocol.NONCE_BYTES)
        self.greeted = False
        self.session: Session | None = None  # None until it has proved the token
        self.unsent: deque[memoryview] | None = None


class StoreServer:
    """Serves the store on `listener`, a bound socket that it takes over. An empty `token` admits anyone.

    `address_key` holds this machine's address as the last client from another reached it, after any NAT.
    """

    def __init__(
        self,
        listener: socket.socket,
        token: str,
        *,
        memory_limit: int = limits.MEMORY_BYTES,
        initial: Mapping[str, bytes] | None = None,
        address_key: str = "",
    ) -> None:
        keyspace = Keyspace(memory_limit)
        for key, value in (initial or {}).items():
            keyspace.set(encode_key(key), value)
        self._machine = StateMachine(keyspace)
        self._keyspace, self._address_key = keyspace, address_key
        self._token, self._memory_limit = token, memory_limit
        self._instance = os.urandom(protocol.NONCE_BYTES)
        self._clients: dict[int, _Client] = {}  # by descriptor
        self._unauthenticated: OrderedDict[_Client, float] = OrderedDict()  # with their times of arrival
        self._authenticated: dict[bytes, _Client] = {}  # by session

        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self.port: int = listener.getsockname()[1]
        self._listener = listener
        self._accept_again: float | None = None
        self._wakeup, self._waker = socket.socketpair()
        # The two have the same methods and flags. Going through `selectors` is measurably slower.
        epoll = getattr(select, "epoll", None)
        self._poll: select.poll = epoll() if epoll else select.poll()
        self._ticks = 1 if epoll else 1000  # in a second
        self._poll.register(listener, select.POLLIN)
        self._poll.register(self._wakeup, select.POLLIN)

        self._thread: threading.Thread | None = None
        self._close_by: float | None = None
        self._closed = threading.Event()

    def start(self) -> None:
        """Serve in a daemon thread."""
        self._thread = threading.Thread(target=self._serve, name="dlaunch-store", daemon=True)
        self._thread.start()

    def usage(self) -> ServerUsage:
        """From any thread."""
        keyspace = self._keyspace
        return ServerUsage(len(self._clients), len(keyspace.values), keyspace.memory_used, self._memory_limit)

    def wait(self) -> None:
        """Until it has stopped serving."""
        self._closed.wait()

    def close(self, linger: float = 0) -> None:
        """Stop serving, once every client has disconnected or `linger` seconds have passed."""
        self._close_by = time.monotonic() + linger
        if self._thread is None:
            self._release()
            return
        with contextlib.suppress(OSError):  # it has stopped already
            self._waker.send(b"!")
        if self._thread is not threading.current_thread():
            self._closed.wait()

    def _serve(self) -> None:
        try:
            if not self._closed.is_set():
                self._loop()
        finally:
            self._release()

    def _loop(self) -> None:
        machine, clients = self._machine, self._clients
        while True:
            now = time.monotonic()
            deadline = machine.expire(now)
            if machine.replies:
                self._send_replies()
            if self._unauthenticated or self._accept_again is not None or self._close_by is not None:
                deadline = self._run_timers(now, deadline)
                if self._close_by is not None and (now >= self._close_by or not self._authenticated):
                    return
            if deadline is None:
                events = self._poll.poll()
            else:
                left = deadline - now if deadline > now else 0
                events = self._poll.poll(self._ticks * min(left, LONGEST_POLL))
            for descriptor, _ in events:
                if client := clients.get(descriptor):
                    self._handle(client)
                    if machine.replies:
                        self._send_replies()
                elif descriptor == self._listener.fileno():
                    self._accept()
                elif descriptor == self._wakeup.fileno():
                    self._wakeup.recv(64)

    def _release(self) -> None:
        for client in self._clients.values():
            client.socket.close()
        for resource in (self._listener, self._wakeup, self._waker):
            resource.close()
        if hasattr(self._poll, "close"):
            self._poll.close()
        self._closed.set()

    def _run_timers(self, now: float, next_wait: float | None) -> float | None:
        """Do what is due, and return when the next thing is."""
        oldest = self._drop_unauthenticated(now - HANDSHAKE_SECONDS)
        if self._accept_again is not None and now >= self._accept_again:
            self._accept_again = None
            self._poll.register(self._listener, select.POLLIN)
        next_handshake = None if oldest is None else oldest + HANDSHAKE_SECONDS
        deadlines = (next_wait, next_handshake, self._accept_again, self._close_by)
        return min((deadline for deadline in deadlines if deadline is not None), default=None)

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
            self._send(client, [protocol.greeting() + protocol.encode(Code.CHALLENGE, 0, challenge)[0]])

    def _handle(self, client: _Client) -> None:
        try:
            if client.unsent:
                self._send_rest(client, client.unsent)
            elif not client.session:
                self._read_proof(client)
            elif not (data := client.socket.recv(READ_BYTES)):
                raise EOFError
            elif frame := client.parser.sole_frame(data):
                code, sequence, fields = frame
                self._machine.request(client.session, code, sequence, fields, time.monotonic())
        except BlockingIOError:
            pass
        except (OSError, EOFError, ProtocolError, MemoryError):
            self._drop(client)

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
        if self._address_key:
            self._note_address(client.socket)
        self._send(
            client, protocol.encode(Code.WELCOME, 0, [protocol.proof(self._token, b"server", *context)])
        )

    def _note_address(self, connection: socket.socket) -> None:
        ours, theirs = (
            end[0].removeprefix("::ffff:") for end in (connection.getsockname(), connection.getpeername())
        )
        if ours != theirs and not is_loopback(ours):
            with contextlib.suppress(StoreError):  # it is full, and the earlier address will do
                self._keyspace.set(encode_key(self._address_key), ours.encode())

    def _send_replies(self) -> None:
        replies = self._machine.replies
        for session, code, fields in replies:
            if client := self._authenticated.get(session.name):
                self._send(client, protocol.encode(code, session.sequence, fields))
        replies.clear()

    def _send(self, client: _Client, pieces: list[bytes]) -> None:
        try:
            sent = client.socket.send(pieces[0], SEND_FLAGS)
        except BlockingIOError:
            sent = 0
        except OSError:
            self._drop(client)
            return
        if len(pieces) > 1 or sent < len(pieces[0]):
            # We stop reading from a client that is slow to read, so it holds one reply at most.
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
            del self._authenticated[client.session.name]
            self._machine.detach(client.session, time.monotonic())
        else:
            del self._unauthenticated[client]
