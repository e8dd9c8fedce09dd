"""Reaches the job's store, after starting it if its address stands for this machine."""

from __future__ import annotations

import dataclasses
import errno
import ipaddress
import os
import socket
from typing import TYPE_CHECKING

from dlaunch.launcher.agent.store import store_advice
from dlaunch.launcher.agent.store.standby_store import StandbyStore
from dlaunch.launcher.config.job import SHARED_JOB_ID, StoreChoice
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.rendezvous import wire
from dlaunch.launcher.rendezvous.messages import ADVICE_DELAY, Node
from dlaunch.store import Store, StoreDenied, StoreUnavailable
from dlaunch.store.address import StoreAddress, join_host_port
from dlaunch.store.housekeeping import addresses, connect_with_reserve, failover_seconds
from dlaunch.store.net import LOOPBACK, file_limit, is_loopback, listen, own_address, source_for
from dlaunch.store.retry import Deadline
from dlaunch.store.serve import serve
from dlaunch.store.tcp.server import ServerUsage, StoreServer

if TYPE_CHECKING:
    from dlaunch.launcher.config.request import PortChoice
    from dlaunch.store.tcp.search import PortSearch

# Short, so that the wait can say what is wrong; the rendezvous tries again.
_CONNECT_TRY = 1.0
_NODES_PER_SECOND = 1000  # that a store surely serves, when all come at once
# A node listens, sends, and relays. More are open while requests overlap.
_LEAST_FILES_PER_NODE, _FILES_PER_NODE = 3, 8
# Every node has been sent the outcome by now, and needs only to read it.
_LINGER = 2.0
# The port may be held by an earlier job that is ending, or by a node of this one that is starting.
_BUSY_PATIENCE = 3.0


class StoreHost:
    def __init__(self, choice: StoreChoice, job_id: str, listener: socket.socket | None, nodes: int) -> None:
        self._nodes = nodes
        self._token, self._job_id, self._listener = choice.token, job_id, listener
        self._choice = choice
        self._server: StoreServer | None = None
        self._standby: StandbyStore | None = None
        self._job_store: Store | None = None
        self._is_private = choice.url is None
        self._if_busy = choice.if_busy
        self._busy_until: Deadline | None = None
        self._advice_due = Deadline(ADVICE_DELAY)
        self._if_alone = ""
        self._search: PortSearch | None = None
        self.url = choice.url or ""
        self.server_id = ""  # of the node that serves it, if one does and others may come

    @property
    def is_renamed(self) -> bool:
        """This node serves the store, under an address that means nothing here."""
        if not self._choice.url:
            return False
        return StoreAddress.parse(self.url).host != StoreAddress.parse(self._choice.url).host

    @property
    def job_store(self) -> Store:
        if self._job_store is None:
            raise StoreUnavailable("the store has not been reached yet")
        return self._job_store

    @property
    def usage(self) -> ServerUsage | None:
        return self._server.usage() if self._server else None

    def open(self, node: Node) -> tuple[Store, Node]:
        """One try. It blocks."""
        try:
            if self._server is None and self._choice.ports:
                self._settle_port(node, self._choice.ports)
            # Once another has served the store, its port is left free for it to come back to.
            elif self._server is None and self._job_store is None:
                self._serve_if_ours(node)
            timeout = max(_CONNECT_TRY, self._nodes / _NODES_PER_SECOND)
            store = connect_with_reserve(self.url, token=self._token, timeout=timeout)
        except StoreUnavailable as error:
            self._check_port()
            raise StoreUnavailable(f"{error}\n{self._advise(node, error)}".rstrip(), error.reason) from None
        try:
            facts = wire.server_facts(store)
            self._check_job_id(facts.get(wire.SERVED_FOR_KEY))
            self._check_file_limit(facts.get(wire.FILE_LIMIT_KEY, ""))
            server = node if self._server else wire.served_by(facts)
            ours, theirs = addresses(store)
        except BaseException:
            store.close()
            raise
        is_elsewhere = not self._server and ours != theirs and not is_loopback(theirs)
        if is_elsewhere and server.address not in ("", theirs):  # NAT, which may forward this port alone
            ours, theirs = source_for(server.address) or ours, server.address
        node = dataclasses.replace(
            node,
            address=ours,
            store_address=theirs,
            serves_store=self._server is not None,
            store_host=server.host,
            if_alone=self._if_alone,
            failover_seconds=failover_seconds(store),
        )
        self.server_id = "" if self._is_private else server.id
        self._job_store = wire.job_store(store, self._job_id)
        return self._job_store, node

    def close(self) -> None:
        if self._server:
            self._server.close(linger=0 if self._is_private else _LINGER)
        elif standby := self._standby:
            standby.server.close()

    def _settle_port(self, node: Node, choice: PortChoice) -> None:
        from dlaunch.store.tcp import search

        host = StoreAddress.parse(self.url).host
        if self._choice.serves != "always":
            self._search = self._search or search.PortSearch(host, choice.ports, choice.name)
            self.url = f"tcp://{join_host_port(host, self._search.find())}"
            return
        try:
            listener = search.listen_on_first_free("", choice.ports)
        except OSError as error:
            raise RequestError(
                f"{node.host} cannot serve the store at port {' or '.join(map(str, choice.ports))}: "
                f"{os.strerror(error.errno or 0)}; name a free one with --store tcp://{host}:PORT"
            ) from None
        self._server = self._serve(node, listener, search.name_mark(choice.name))
        self.url = f"tcp://{join_host_port(host if own_address(host) else LOOPBACK, self._server.port)}"
        self._if_alone = store_advice.of_chosen_port(dataclasses.replace(self._choice, url=self.url), node)

    def _serve_if_ours(self, node: Node) -> None:
        if self._listener or self._is_private:
            self._server = self._serve(node, self._listener)
            self.url = self.url or f"tcp://{LOOPBACK}:{self._server.port}"
            return
        choice, address = self._choice, StoreAddress.parse(self.url)
        if address.scheme != "tcp" or choice.serves == "never":
            return
        if not self._standby and (own := own_address(address.host)):
            narrow = own if _means_one_address(address.host) else ""
            listener = (_claim(address, "") if choice.on_all_addresses else None) or _claim(address, narrow)
            if listener:
                on_loopback = is_loopback(listener.getsockname()[0])
                self._if_alone = store_advice.if_alone(choice, node, on_loopback=on_loopback)
                self._server = self._serve(node, listener)
        elif choice.serves == "always":
            self.url, self._if_alone = _on_loopback(address), store_advice.as_first_node(choice, node)
            self._server = self._serve(node, listener) if (listener := _claim(address, "")) else None
        elif choice.serves == "if-reached":
            self._serve_if_reached(node, address)

    def _serve_if_reached(self, node: Node, address: StoreAddress) -> None:
        if self._standby is None:
            try:
                listener = listen("", address.port)
            except OSError:  # then it is not here that the others will find the store
                return
            self._standby = StandbyStore(self._serve(node, listener), node.id, self._job_id, self._token)
        try:
            is_ours = self._standby.is_the_jobs(address, _CONNECT_TRY)
        except StoreDenied as error:
            if self._if_busy and node.claimed_rank == 0:  # the others may well know the address otherwise
                raise StoreUnavailable(str(error)) from None
            raise
        server, self._standby = self._standby.server, None
        if is_ours:
            self._server, self._if_alone = server, store_advice.as_first_node(self._choice, node)
            self.url = _on_loopback(address)
        else:
            server.close()

    def _serve(self, node: Node, listener: socket.socket | None, mark: bytes = b"") -> StoreServer:
        facts = {
            wire.SERVED_FOR_KEY: self._job_id,
            wire.SERVED_BY_KEY: node.host,
            wire.SERVER_ID_KEY: node.id,
            wire.FILE_LIMIT_KEY: str(file_limit()),
        }
        initial = {key: os.fsencode(value) for key, value in facts.items()}
        return serve(self._token, listener, initial=initial, address_key=wire.SERVER_ADDRESS_KEY, mark=mark)

    def _advise(self, node: Node, error: StoreUnavailable) -> str:
        if self._server or self._job_store or self._advice_due.left:
            return ""
        if self._standby:
            advice = store_advice.as_first_node(self._choice, node)
            if self._if_busy and node.claimed_rank == 0:  # by its launcher's rules, no other would serve
                return advice
            return f"{store_advice.of_failure(self._choice, node, error)}\n{advice}".lstrip()
        if self._choice.ports or not own_address(StoreAddress.parse(self.url).host):
            return store_advice.of_failure(self._choice, node, error)
        return store_advice.of_own_address(self._choice, node) if self._choice.serves == "never" else ""

    def _check_port(self) -> None:
        """The address is ours, yet we can neither serve there nor reach a store."""
        address = StoreAddress.parse(self.url)
        if not self._if_busy or self._server or self._standby or self._job_store:
            return
        if self._choice.serves == "never" or not own_address(address.host):
            return
        self._busy_until = self._busy_until or Deadline(_BUSY_PATIENCE)
        if not self._busy_until.left:
            raise RequestError(f"cannot serve the store at {address}: the port is in use; {self._if_busy}")

    def _check_file_limit(self, limit: str) -> None:
        """Or the store would stop accepting, and the nodes that are left over would wait in vain."""
        if limit.isdecimal() and int(limit) < _LEAST_FILES_PER_NODE * self._nodes:
            raise RequestError(
                f"the store at {StoreAddress.parse(self.url)} may open {limit} files, too few for "
                f"{self._nodes} nodes; raise `ulimit -Hn` on its host to {_FILES_PER_NODE * self._nodes}"
            )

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


def _on_loopback(address: StoreAddress) -> str:
    return f"tcp://{LOOPBACK}:{address.port}"


def _claim(address: StoreAddress, host: str) -> socket.socket | None:
    try:
        return listen(host, address.port)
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
