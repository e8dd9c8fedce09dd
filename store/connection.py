"""One connection to a TCP store: dialling, the handshake, and a request at a time."""

from __future__ import annotations

import contextlib
import errno
import hmac
import os
import select
import socket
import threading
import time
from collections.abc import Sequence

from dlaunch.store import protocol, sockets
from dlaunch.store.address import StoreAddress
from dlaunch.store.errors import StoreDenied, StoreUnavailable
from dlaunch.store.protocol import Code, ProtocolError

_SAME_TOKEN = "give every node the same one with --token-file or DLAUNCH_TOKEN"
# A large frame may pass its deadline for as long as some of it moves this often.
_PROGRESS_SECONDS = 3.0


class Silence(OSError):
    """Our own deadline passed. The kernel giving up on a link is a TimeoutError instead."""


class Connection:
    """Used by one thread at a time; any thread may `interrupt` it. Its session outlasts its sockets."""

    def __init__(self, address: StoreAddress, token: str, closed: threading.Event) -> None:
        self.sequence = 0
        self.addresses = ("", "")
        self.socket: socket.socket | None = None
        self._address = address
        self._token = token
        self._closed = closed
        self._session = os.urandom(protocol.NONCE_BYTES)
        self._parser = protocol.Parser()
        self._poll = select.poll()

    def open(self, instance: bytes | None, patience: float) -> bytes:
        """Try each address once. Returns the server's instance, which must be `instance` if given."""
        host, port = self._address.host, self._address.port
        try:
            # Given a str, getaddrinfo imports the IDNA codec, which takes longer than connecting.
            found = socket.getaddrinfo(
                host.encode() if host.isascii() else host, port, type=socket.SOCK_STREAM
            )
        except (OSError, UnicodeError) as error:
            raise StoreUnavailable(
                f"cannot resolve the store's host {host!r} ({getattr(error, 'strerror', error)}); "
                "check the name, or use its IP address",
                "unresolvable",
            ) from None
        failures: list[OSError] = []
        for family, _, _, _, target in found:
            try:
                self._dial(family, target, time.monotonic() + patience)
            except OSError as error:
                self.close()
                failures.append(error)
            else:
                return self._introduce(instance, time.monotonic() + patience)
        # A family that this host lacks fails too, and says nothing about the store.
        telling = [
            error for error in failures if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
        ]
        raise self._explain(telling or failures, reached_before=instance is not None)

    def exchange(self, code: int, fields: Sequence[bytes], deadline: float) -> tuple[int, list[bytes]]:
        self._send(protocol.encode(code, self.sequence, fields), deadline)
        code, sequence, reply = self._receive(deadline)
        if sequence != self.sequence:
            raise ProtocolError("a reply to another request")
        return code, reply

    def interrupt(self) -> None:
        if connection := self.socket:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        connection, self.socket = self.socket, None
        if connection:
            connection.close()

    __del__ = close

    def _explain(self, failures: list[OSError], *, reached_before: bool) -> StoreUnavailable:
        refused = [error.errno == errno.ECONNREFUSED for error in failures]
        if reached_before and all(refused):
            return StoreUnavailable(f"the store at {self._address} is gone: its server has stopped", "gone")
        if any(refused):
            return StoreUnavailable(
                f"the connection to the store at {self._address} was refused: nothing listens on that port; "
                "check the port, and that the store's node has started",
                "refused",
            )
        return StoreUnavailable(
            f"cannot reach the store at {self._address} ({failures[0].strerror}); "
            "check the address, the route and any firewall on that port",
            "unreachable",
        )

    def _dial(self, family: int, target: tuple[object, ...], deadline: float) -> None:
        self.socket = connection = socket.socket(family, socket.SOCK_STREAM)
        sockets.configure(connection)
        self._parser = protocol.Parser()
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        status = connection.connect_ex(target)
        if self._closed.is_set():  # an interrupt before this point found nothing to shut down
            status = errno.ECONNABORTED
        if status == errno.EINPROGRESS:
            self._await_room(connection, deadline)
            status = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        # Dialling a local port on which nothing listens can, by chance, connect a socket to itself.
        if status == 0 and connection.getsockname()[:2] == target[:2]:
            status = errno.ECONNREFUSED
        if status:
            raise OSError(status, os.strerror(status))
        self.addresses = (connection.getsockname()[0], connection.getpeername()[0])

    def _introduce(self, instance: bytes | None, deadline: float) -> bytes:
        try:
            return self._handshake(instance, deadline)
        except ProtocolError as error:
            if instance is not None:
                raise self._replaced() from None
            raise StoreDenied(
                f"what listens at {self._address} is not a dlaunch store ({error}); use another port"
            ) from None
        except Silence:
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

    def _handshake(self, expected: bytes | None, deadline: float) -> bytes:
        store = f"the store at {self._address}"
        self._send([protocol.greeting()], deadline)
        while (version := self._parser.version()) is None:
            self._read(deadline)
        if version != protocol.VERSION:
            raise StoreDenied(
                f"{store} speaks protocol version {version}, and this dlaunch version {protocol.VERSION}; "
                "install the same dlaunch on every node"
            )
        code, _, fields = self._parser.frame() or self._receive(deadline)
        if code != Code.CHALLENGE or len(fields) != 3:
            raise ProtocolError("it sent no challenge")
        instance, their_nonce, has_token = fields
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
                    sent = connection.send(rest, sockets.SEND_FLAGS)
                except BlockingIOError:
                    sent = 0
                if sent == len(rest):
                    break
                rest = memoryview(rest)[sent:]
                deadline = max(deadline, time.monotonic() + _PROGRESS_SECONDS)
                self._await_room(connection, deadline)

    def _receive(self, deadline: float) -> protocol.Frame:
        while True:
            self._read(deadline)
            if frame := self._parser.frame():
                return frame
            if self._parser.pending() > sockets.READ_BYTES:
                deadline = max(deadline, time.monotonic() + _PROGRESS_SECONDS)

    def _read(self, deadline: float) -> None:
        _await(self._poll, deadline)
        data = self._open_socket().recv(sockets.READ_BYTES)
        if not data:
            raise OSError(errno.ECONNRESET, "closed by the other end")
        self._parser.feed(data)

    def _await_room(self, connection: socket.socket, deadline: float) -> None:
        poll = select.poll()
        poll.register(connection, select.POLLOUT)
        _await(poll, deadline)


def _await(poll: select.poll, deadline: float) -> None:
    while True:
        left = deadline - time.monotonic()
        if poll.poll(max(0.0, min(left, sockets.LONGEST_POLL)) * 1000):
            return
        if left <= 0:
            raise Silence(errno.ETIMEDOUT, "no answer")
