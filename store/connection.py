"""A client's connection to either kind of store, and the socket settings that the server shares."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import threading
import time
from abc import ABC, abstractmethod

from dlaunch.store.address import StoreAddress
from dlaunch.store.errors import StoreUnavailable

Socket = socket.socket  # inside `Connection` that name is the attribute
# Larger reads make malloc map and unmap memory for every small frame.
READ_BYTES = 64 << 10
# A script may have restored SIGPIPE's default action, which would kill it without a word.
SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
# poll() takes its timeout as a C int of milliseconds.
LONGEST_POLL = 86400.0

# The kernel gives up a link that has been silent for 30 s. Not every system has every option.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 15,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 3,
    "TCP_USER_TIMEOUT": 30_000,
}


class NoAnswer(OSError):
    """Our own deadline passed. The kernel giving up on a link is a TimeoutError instead."""


class Connection(ABC):
    """Used by one thread at a time; any thread may `interrupt` it."""

    def __init__(self, address: StoreAddress, closed: threading.Event) -> None:
        self.sequence = 0
        self.addresses = ("", "")
        self.socket: Socket | None = None
        self._address = address
        self._closed = closed

    @abstractmethod
    def open(self, timeout: float) -> None:
        """Make one try at connecting and logging in."""

    def dial(self, timeout: float, *, refusal_is_final: bool) -> Socket:
        """Try each address once. The socket does not block."""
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
                return self._connect(family, target, time.monotonic() + timeout)
            except OSError as error:
                self.close()
                failures.append(error)
        # A family that this host lacks fails too, and says nothing about the store.
        telling = [
            error for error in failures if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
        ]
        raise self._explain(telling or failures, refusal_is_final=refusal_is_final)

    def interrupt(self) -> None:
        if sock := self.socket:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)  # beneath TLS, which is its user's

    def close(self) -> None:
        sock, self.socket = self.socket, None
        if sock:
            sock.close()

    def __del__(self) -> None:
        self.close()

    def _explain(self, failures: list[OSError], *, refusal_is_final: bool) -> StoreUnavailable:
        refused = [error.errno == errno.ECONNREFUSED for error in failures]
        if refusal_is_final and all(refused):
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

    def _connect(self, family: int, target: tuple[object, ...], deadline: float) -> Socket:
        self.socket = sock = socket.socket(family, socket.SOCK_STREAM)
        configure_socket(sock)
        status = sock.connect_ex(target)
        if self._closed.is_set():  # an interrupt before this point found nothing to shut down
            status = errno.ECONNABORTED
        if status == errno.EINPROGRESS:
            await_writable(sock, deadline)
            status = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        # Dialling a local port on which nothing listens can, by chance, connect a socket to itself.
        if status == 0 and sock.getsockname()[:2] == target[:2]:
            status = errno.ECONNREFUSED
        if status:
            raise OSError(status, os.strerror(status))
        self.addresses = (sock.getsockname()[0], sock.getpeername()[0])
        return sock


def await_writable(sock: Socket, deadline: float) -> None:
    poll = select.poll()
    poll.register(sock, select.POLLOUT)
    await_event(poll, deadline)


def await_event(poll: select.poll, deadline: float) -> None:
    while True:
        left = deadline - time.monotonic()
        if poll.poll(max(0.0, min(left, LONGEST_POLL)) * 1000):
            return
        if left <= 0:
            raise NoAnswer(errno.ETIMEDOUT, "no answer")


def configure_socket(sock: Socket) -> None:
    sock.setblocking(False)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        try:
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        except (AttributeError, OSError):
            continue
