"""Reaches the job's store, after starting it if its address is this machine's."""

from __future__ import annotations

import dataclasses
import errno
import ipaddress
import os
import socket

from dlaunch.launcher.config.job import SHARED_JOB_ID, StoreChoice
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.rendezvous import wire
from dlaunch.launcher.rendezvous.messages import Node
from dlaunch.store import Store, StoreUnavailable
from dlaunch.store.address import StoreAddress
from dlaunch.store.housekeeping import addresses, connect_with_reserve
from dlaunch.store.net import LOOPBACK, listen, own_address
from dlaunch.store.retry import Deadline
from dlaunch.store.serve import serve
from dlaunch.store.tcp.server import StoreServer

# Short, so that the wait can say what is wrong; the rendezvous tries again.
_CONNECT_TRY = 1.0
# Every node has been sent the outcome by now, and needs only to read it.
_LINGER = 2.0
# The port may be held by an earlier job that is ending, or by a node of this one that is starting.
_BUSY_PATIENCE = 3.0


class StoreHost:
    def __init__(self, choice: StoreChoice, job_id: str, listener: socket.socket | None) -> None:
        self._token, self._job_id, self._listener = choice.token, job_id, listener
        self._server: StoreServer | None = None
        self._job_store: Store | None = None
        self._is_private = choice.url is None
        self._if_busy = choice.if_busy
        self._busy_until: Deadline | None = None
        self.url = choice.url or ""

    @property
    def job_store(self) -> Store:
        if self._job_store is None:
            raise StoreUnavailable("the store has not been reached yet")
        return self._job_store

    def open(self, node: Node) -> tuple[Store, Node]:
        """One try. It blocks."""
        # Once another has served the store, its port is left free for it to come back to.
        if self._server is None and self._job_store is None:
            self._serve_if_ours(node.host)
        try:
            store = connect_with_reserve(self.url, token=self._token, timeout=_CONNECT_TRY)
        except StoreUnavailable:
            self._check_port()
            raise
        try:
            served_for = self._job_id if self._server else wire.served_for(store)
            self._check_job_id(served_for)
            store_host = node.host if self._server else wire.served_by(store)
            ours, theirs = addresses(store)
        except BaseException:
            store.close()
            raise
        node = dataclasses.replace(
            node,
            address=ours,
            store_address=theirs,
            serves_store=self._server is not None,
            store_host=store_host,
        )
        self._job_store = wire.job_store(store, self._job_id)
        return self._job_store, node

    def close(self) -> None:
        if self._server:
            self._server.close(linger=0 if self._is_private else _LINGER)

    def _serve_if_ours(self, host: str) -> None:
        listener = self._listener or (None if self._is_private else _claim(StoreAddress.parse(self.url)))
        if listener or self._is_private:
            initial = {wire.SERVED_FOR_KEY: self._job_id.encode(), wire.SERVED_BY_KEY: os.fsencode(host)}
            self._server = serve(self._token, listener, initial=initial)
            self.url = self.url or f"tcp://{LOOPBACK}:{self._server.port}"

    def _check_port(self) -> None:
        """The address is ours, yet we can neither serve there nor reach a store."""
        address = StoreAddress.parse(self.url)
        if not self._if_busy or self._server or self._job_store or not own_address(address.host):
            return
        self._busy_until = self._busy_until or Deadline(_BUSY_PATIENCE)
        if not self._busy_until.left:
            raise RequestError(f"cannot serve the store at {address}: the port is in use; {self._if_busy}")

    def _check_job_id(self, served_for: str | None) -> None:
        if self._job_id != SHARED_JOB_ID:
            return
        if served_for is None:
            raise RequestError(
                f"other jobs may use the store {StoreAddress.parse(self.url)}, so name this one: "
                "give every node the same --job-id"
            )
        if served_for != SHARED_JOB_ID:
            raise RequestError(
                f"this store is served by job {served_for}; to join it, add --job-id {served_for}"
            )


def _claim(address: StoreAddress) -> socket.socket | None:
    """Only the machine that has an address can bind it."""
    if address.scheme != "tcp":
        return None
    if (own := own_address(address.host)) is None:
        return None
    try:
        return listen(own if _means_one_address(address.host) else "", address.port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:  # a store is there already, or connecting will say what is
            return None
        raise RequestError(
            f"cannot serve the store at {address}: {error.strerror}; choose another port"
        ) from None


def _means_one_address(host: str) -> bool:
    """Other nodes may resolve a name differently: a host's own often gives 127.0.1.1."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return True
