"""One connection to a TCP store: dialling, the handshake, and a request at a time."""

from __future__ import annotations

import errno
import hmac
import math
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence

from dlaunch.store.address import StoreAddress
from dlaunch.store.connection import (
    LONGEST_POLL,
    READ_BYTES,
    SEND_FLAGS,
    Connection,
    NoAnswer,
    await_event,
    await_writable,
)
from dlaunch.store.errors import ProtocolError, StoreDenied, StoreUnavailable
from dlaunch.store.tcp import protocol
from dlaunch.store.tcp.protocol import Code

_SAME_TOKEN = "give every node the same one with --token-file or DLAUNCH_TOKEN"
# A large frame may pass its deadline for as long as some of it moves this often.
_PROGRESS_SECONDS = 3.0
_FIRST_READ_BYTES = 448  # Python allocates this much without malloc


class Credentials:
    """What a client's connections share: its token, how their sessions' names begin, and their server."""

    def __init__(self, token: str, session_mark: bytes = b"") -> None:
        self.token = token
        self.session_mark = session_mark
        self.instance: bytes | None = None


class TcpConnection(Connection):
    """Its session outlasts its sockets."""

    def __init__(self, address: StoreAddress, credentials: Credentials, closed: threading.Event) -> None:
        super().__init__(address, closed)
        self._credentials = credentials
        self._token = credentials.token
        self._session = credentials.session_mark + os.urandom(
            protocol.NONCE_BYTES - len(credentials.session_mark)
        )
        self._parser = protocol.Parser()
        self._poll = select.poll()

    def open(self, timeout: float) -> None:
        self._credentials.instance = self._begin(self._handshake, timeout)

    def ask_instance(self, timeout: float) -> bytes:
        """Which server listens there, by its own word. Nothing is proved, and no request can follow."""
        return self._begin(lambda deadline: self._greet(deadline)[0], timeout)

    def exchange(
        self, code: int, fields: Sequence[bytes], wait: float, timeout: float
    ) -> tuple[int, list[bytes]]:
        """The server may hold the request for `wait` seconds, and its reply is overdue after `timeout`."""
        if code in protocol.WAITING:
            fields = (b"%d" % math.ceil(wait * 1000), *fields)
        connection = self.socket or self._open_socket()
        pieces = protocol.encode(code, self.sequence, fields)
        # Nearly every request and reply is small, and moves at once. `_send` and `_receive` do the rest.
        try:
            sent = connection.send(pieces[0], SEND_FLAGS)
        except BlockingIOError:
            sent = 0
        if sent < len(pieces[0]) or len(pieces) > 1:
            self._send([pieces[0][sent:], *pieces[1:]], time.monotonic() + timeout)
        if timeout > LONGEST_POLL:
            await_event(self._poll, time.monotonic() + timeout)
        elif not self._poll.poll(1000 * timeout):
            raise NoAnswer(errno.ETIMEDOUT, "no answer")
        frame = self._parser.sole_frame(connection.recv(_FIRST_READ_BYTES))
        code, sequence, reply = frame or self._receive(time.monotonic() + timeout - wait)
        if sequence != self.sequence:
            raise ProtocolError("a reply to another request")
        return code, reply

    def _begin(self, converse: Callable[[float], bytes], timeout: float) -> bytes:
        instance = self._credentials.instance
        connection = self.dial(timeout, refusal_is_final=instance is not None)
        self._parser = protocol.Parser()
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        try:
            return converse(time.monotonic() + timeout)
        except ProtocolError as error:
            if instance is not None:
                raise self._replaced() from None
            raise StoreDenied(
                f"what listens at {self._address} is not a dlaunch store ({error}); use another port"
            ) from None
        except NoAnswer:
            raise StoreUnavailable(
                f"{self._address} accepts connections but does not answer: "
                "the store is frozen or overloaded, or this is not a dlaunch store",
                "unreachable",
            ) from None
        except OSError as error:
            raise StoreUnavailable(
                f"{self._address} hung up during the greeting ({error.strerror}): "
                "the store is stopping, or this is not a dlaunch store"
            ) from None

    def _replaced(self) -> StoreUnavailable:
        return StoreUnavailable(
            f"the store at {self._address} is gone: another server has its port now", "gone"
        )

    def _greet(self, deadline: float) -> list[bytes]:
        """The fields of the server's challenge."""
        store = f"the store at {self._address}"
        self._send([protocol.greeting()], deadline)
        while (version := self._parser.version()) is None:
            self._parser.feed(self._read(deadline))
        if version != protocol.VERSION:
            raise StoreDenied(
                f"{store} speaks protocol version {version}, and this dlaunch version {protocol.VERSION}; "
                "install the same dlaunch on every node"
            )
        code, revision, fields = self._parser.frame() or self._receive(deadline)
        if code != Code.CHALLENGE or len(fields) != 3:
            raise ProtocolError("it sent no challenge")
        if revision < protocol.REVISION and self._session.startswith(protocol.RELAY_MARK):
            raise StoreDenied(f"{store} is served by an older dlaunch; install the same one on every node")
        return fields

    def _handshake(self, deadline: float) -> bytes:
        store, expected = f"the store at {self._address}", self._credentials.instance
        instance, their_nonce, has_token = self._greet(deadline)
        if expected not in (None, instance):
            raise self._replaced()
        if has_token == b"1" and not self._token:
            raise StoreDenied(f"{store} asks for a token, and none was given; {_SAME_TOKEN}")
        if has_token != b"1" and self._token:
            raise StoreDenied(
                f"{store} runs without a token, so it cannot prove that it is yours; "
                'if that is intended, pass --no-auth, or token="" to connect()'
            )
        nonce = os.urandom(protocol.NONCE_BYTES)
        context = (instance, their_nonce, nonce, self._session)
        proof = protocol.proof(self._token, b"client", *context)
        self._send(protocol.encode(Code.PROOF, 0, (nonce, self._session, proof)), deadline)
        code, _, fields = self._receive(deadline)
        if code == Code.DENIED:
            raise StoreDenied(f"{store} refused the token; {_SAME_TOKEN}")
        if not hmac.compare_digest(b"".join(fields), protocol.proof(self._token, b"server", *context)):
            raise StoreDenied(f"{store} could not prove that it has the token; check the address")
        self._parser.limit = protocol.REPLY_FRAME_BYTES
        return instance

    def _open_socket(self) -> socket.socket:
        if self.socket is None:
            raise OSError(errno.ENOTCONN, "not connected")
        return self.socket

    def _send(self, pieces: list[bytes], deadline: float) -> None:
        connection = self._open_socket()
        rest: bytes | memoryview
        for rest in pieces:
            while True:
                try:
                    sent = connection.send(rest, SEND_FLAGS)
                except BlockingIOError:
                    sent = 0
                if sent == len(rest):
                    break
                rest = memoryview(rest)[sent:]
                deadline = max(deadline, time.monotonic() + _PROGRESS_SECONDS)
                await_writable(connection, deadline)

    def _receive(self, deadline: float) -> protocol.Frame:
        while not (frame := self._parser.sole_frame(self._read(deadline))):
            if self._parser.pending() > READ_BYTES:
                deadline = max(deadline, time.monotonic() + _PROGRESS_SECONDS)
        return frame

    def _read(self, deadline: float) -> bytes:
        await_event(self._poll, deadline)
        data = self._open_socket().recv(READ_BYTES)
        if not data:
            raise OSError(errno.ECONNRESET, "closed by the other end")
        return data
