"""Serves the TCP store from this process."""

from __future__ import annotations

import socket
from collections.abc import Mapping

from dlaunch.store import limits, net
from dlaunch.store.tcp.server import StoreServer


def serve(
    token: str,
    listener: socket.socket | None = None,
    *,
    initial: Mapping[str, bytes] | None = None,
    address_key: str = "",
    mark: bytes = b"",
    memory_limit: int = limits.MEMORY_BYTES,
) -> StoreServer:
    """On a thread, until its `close`. Without a listener, on a free port of loopback."""
    listener = listener or net.listen(net.LOOPBACK, 0)
    server = StoreServer(
        listener, token, memory_limit=memory_limit, initial=initial, address_key=address_key, mark=mark
    )
    server.start()
    return server
