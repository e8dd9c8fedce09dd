"""Ports that are ours from the moment we name them."""

from __future__ import annotations

import os
import socket
import sys

from dlaunch.store.net import listen


class Ports:
    """Each is bound with SO_REUSEADDR and never listened on.

    The kernel then gives it to nobody who asks for a free port, while a rank that names it, and sets
    SO_REUSEADDR as servers do, can bind it.
    """

    def __init__(self, count: int) -> None:
        self._sockets = [_reserve() for _ in range(count)]
        self.numbers: list[int] = [sock.getsockname()[1] for sock in self._sockets]
        if sys.platform != "linux":  # BSD sockets would refuse the rank too
            self.release()

    def release(self) -> None:
        for sock in self._sockets:
            sock.close()


def obstacle(port: int) -> str:
    """Why a rank could not serve on a port that the user chose; empty if it could."""
    try:
        listen("", port).close()
    except OSError as error:
        return os.strerror(error.errno) if error.errno else str(error)
    return ""


def _reserve() -> socket.socket:
    try:
        return _bound(socket.AF_INET6)
    except OSError:
        return _bound(socket.AF_INET)


def _bound(family: socket.AddressFamily) -> socket.socket:
    sock = socket.socket(family)
    try:
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind(("", 0))
        # After binding: some kernels would otherwise pick a port that another job holds in the same way.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    except OSError:
        sock.close()
        raise
    return sock
