"""A server that takes the first free one of several ports, and its clients' search for it.

They know it by its name, which it gives before any token is proved. So nothing that bears on the token
goes to whoever holds the other ports, and a wrong token is still told from another job's store.
"""

from __future__ import annotations

import errno
import functools
import hashlib
import os
import queue
import socket
import threading
from collections.abc import Sequence

from dlaunch.store import net
from dlaunch.store.address import StoreAddress
from dlaunch.store.errors import StoreDenied, StoreUnavailable
from dlaunch.store.retry import BlockingCall
from dlaunch.store.tcp.connection import Credentials, TcpConnection

_ANSWER_SECONDS = 10.0  # a silent port delays no other, so an overloaded server can have long
_TRY_SECONDS = 0.25


def name_mark(name: str) -> bytes:
    """With which the instance of a server of that name begins."""
    return hashlib.sha256(os.fsencode(name)).digest()[:16]


def listen_on_first_free(host: str, ports: Sequence[int]) -> socket.socket:
    for port in ports[:-1]:
        try:
            return net.listen(host, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    return net.listen(host, ports[-1])


class PortSearch:
    """It asks at all ports at once: one that refuses may be held without a listener, or have been let go."""

    def __init__(self, host: str, ports: Sequence[int], name: str) -> None:
        self._host, self._ports, self._mark = host, ports, name_mark(name)
        self._asked: dict[int, BlockingCall[None]] = {}
        self._answered: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._trouble = StoreUnavailable(f"no answer yet from {self._address(ports[0])}", "unreachable")

    def find(self) -> int:
        """One short try. Questions that are still open then count for the next."""
        for port in self._ports:
            if port not in self._asked:
                done = functools.partial(self._answered.put, port)
                self._asked[port] = BlockingCall(functools.partial(self._ask, port), done)
        while self._asked:
            try:
                port = self._answered.get(timeout=_TRY_SECONDS)
            except queue.Empty:
                break
            try:
                self._asked.pop(port).result()
            except StoreUnavailable as error:
                self._trouble = error if port == self._ports[0] else self._trouble
            else:
                return port
        raise StoreUnavailable(str(self._trouble), self._trouble.reason)

    def _ask(self, port: int) -> None:
        connection = TcpConnection(self._address(port), Credentials(""), threading.Event())
        try:
            if connection.ask_instance(_ANSWER_SECONDS).startswith(self._mark):
                return
        except StoreDenied:
            pass
        finally:
            connection.close()
        raise StoreUnavailable(
            f"what listens at {self._address(port)} is not this job's store, which has not been found at "
            "another port; check that the store's node has started"
        )

    def _address(self, port: int) -> StoreAddress:
        return StoreAddress("tcp", self._host, port)
