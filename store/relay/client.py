"""A rank's connection to its node's relay."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence

from dlaunch.store import connect, limits
from dlaunch.store.address import StoreAddress
from dlaunch.store.backend import Backend
from dlaunch.store.connection import Socket
from dlaunch.store.errors import StoreDenied, StoreUnavailable
from dlaunch.store.net import LOOPBACK
from dlaunch.store.relay.caller import Caller, RelayAccess
from dlaunch.store.store import Store
from dlaunch.store.tcp.client import TcpBackend
from dlaunch.store.tcp.connection import TcpConnection
from dlaunch.store.tcp.protocol import Code


def connect_through(
    access: RelayAccess, relay_token: str, url: str, token: str, timeout: float = 60.0
) -> Store:
    """Directly, if the relay is out of reach, as it is from a container with a network of its own."""
    with contextlib.suppress(StoreUnavailable, StoreDenied):
        return Store(_RelayBackend(access, relay_token, StoreAddress.parse(url), timeout))
    return connect(url, token=token, timeout=timeout)


class _RelayAddress(StoreAddress):
    """Errors name the store itself, which is the address that users know."""

    store: StoreAddress

    def __str__(self) -> str:
        return str(self.store)


class _RelayConnection(TcpConnection):
    def dial(self, timeout: float, *, refusal_is_final: bool) -> Socket:
        return super().dial(timeout, refusal_is_final=True)  # it listens before any rank starts


class _RelayBackend(TcpBackend):
    _connection_type = _RelayConnection

    def __init__(self, access: RelayAccess, token: str, store: StoreAddress, timeout: float) -> None:
        address = _RelayAddress("tcp", LOOPBACK, access.port)
        address.store = store
        if store.redis and store.redis.sentinel:
            # A failover takes as long as the Sentinels are set to. The agent ends the job if it is overdue.
            timeout = max(timeout, limits.SESSION_SECONDS / 2)
        caller = Caller(access.world, access.local_rank, access.local_size)
        super().__init__(address, token, timeout, caller.session_mark)
        self._node_ranks = range(access.first_rank, access.first_rank + access.local_size)
        self._on_this_node = {access.world_size: access.local_size}  # by a barrier's size

    def among(self, members: Sequence[int]) -> Backend:
        view = copy.copy(self)
        view._on_this_node = {len(members): sum(map(self._node_ranks.__contains__, members))}
        return view

    def barrier(self, name: bytes, rank: int, size: int, timeout: float) -> None:
        numbers = (rank, size, self._on_this_node.get(size, 0))
        self._request(Code.BARRIER, (name, *(b"%d" % number for number in numbers)), timeout)
