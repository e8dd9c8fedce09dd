"""Finds ports of other nodes that this one cannot reach, though they listen. Every call here blocks."""

from __future__ import annotations

from collections.abc import Mapping

from dlaunch.launcher import codec
from dlaunch.launcher.agent.attempt import AgentServices
from dlaunch.launcher.agent.status import connections
from dlaunch.launcher.agent.status.connections import ESTABLISHED, SYN_SENT, Connection
from dlaunch.launcher.failure import firewalls
from dlaunch.launcher.failure.firewalls import BlockedPort
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous import queries, wire
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.store import StoreError, net
from dlaunch.store.address import StoreAddress

_PROBE_SECONDS = 1.5  # for two packets
_PEER_PATIENCE = 60.0
_MOST_TARGETS = 4  # in one look


@dataclass(frozen=True)
class _Peer:
    id: str
    host: str
    address: str
    port: int  # of its agent, which closes every connection at once
    free_ports: tuple[int, int]


@dataclass(frozen=True)
class _Target:
    node_rank: int
    address: str
    port: int


@dataclass(frozen=True)
class Finding:
    blocked: BlockedPort
    is_master_port: bool
    cut_off: list[int]  # ranks that dial it, and have no other connection to that node, but to stores


class PortProbe:
    def __init__(self, services: AgentServices, assignment: Assignment, node_id: str) -> None:
        self._assignment, self._node_id, self._host = assignment, node_id, services.host
        self._config, self._store = services.config, services.store.job_store
        self._keys = self._store.prefixed(f"{assignment.key_prefix}/ports")
        torch_port, paddle_port = assignment.master_ports
        self._master_ports = services.config.master_port or torch_port, paddle_port
        self._store_ports = (*self._master_ports, StoreAddress.parse(services.store.url).port)
        self._addresses: list[str] = []  # by node rank
        self._open: set[_Target] = set()
        self._listened: set[_Target] = set()

    def try_next_node(self, own_port: int) -> BlockedPort | None:
        ours = self._assignment
        me = _Peer(self._node_id, self._host, ours.address, own_port, connections.free_ports())
        self._keys.set(str(ours.node_rank), codec.dumps(me))
        peer = self._peer(after := (ours.node_rank + 1) % ours.nnodes)
        return (
            None if peer.address == me.address else self._try(_Target(after, peer.address, peer.port), peer)
        )

    def look(self, pids: Mapping[int, int]) -> list[Finding]:
        """At the connections of these ranks, after a setback since the last look."""
        table = connections.table()
        any_dials = any(each.state == SYN_SENT for each in table)
        by_rank = {rank: connections.of_family(pid, table) for rank, pid in pids.items() if any_dials}
        findings = []
        for target, dialling in list(self._suspects(table, by_rank).items())[:_MOST_TARGETS]:
            if not self._listens(peer := self._peer(target.node_rank), target.port):
                continue
            if not dialling and target not in self._listened:  # it may have begun after the ranks' last try
                self._listened.add(target)
            elif blocked := self._try(target, peer):
                cut_off = [rank for rank in dialling if not self._is_connected(by_rank[rank], target.address)]
                is_master_port = target.node_rank == 0 and target.port in self._master_ports
                findings.append(Finding(blocked, is_master_port, cut_off))
        return findings

    def warn(self, blocked: BlockedPort) -> None:
        """On all nodes. Of those that find the same, the first speaks."""
        topic = blocked.port if blocked.port in self._master_ports or not blocked.free_ports else "free"
        if self._keys.add(f"told/{topic}", 1) == 1 and (state := wire.read_state(self._store)):
            queries.tell(self._store, [slot.id for slot in state.slots], Query("notice", blocked.warning()))

    def _suspects(
        self, table: list[Connection], by_rank: Mapping[int, list[Connection]]
    ) -> dict[_Target, list[int]]:
        """With the ranks that dial each. A refusal leaves no trace, so the master ports always count."""
        masters = self._masters()
        reached = {(each.remote_address, each.remote_port) for each in table if each.state != SYN_SENT}
        self._open.update(target for target in masters if (target.address, target.port) in reached)
        suspects: dict[_Target, list[int]] = {target: [] for target in masters}
        for rank, own in by_rank.items():
            for place in {(each.remote_address, each.remote_port) for each in own if each.state == SYN_SENT}:
                known = [target for target in masters if (target.address, target.port) == place]
                for target in known or self._on_nodes(*place):
                    suspects.setdefault(target, []).append(rank)
        return {target: ranks for target, ranks in suspects.items() if target not in self._open}

    def _masters(self) -> list[_Target]:
        address, name = self._assignment.master_address, self._config.master_address
        if address == self._assignment.address:
            return []
        named = (name and net.resolve(name)) or [address]
        torch_port, paddle_port = self._master_ports
        return [
            _Target(0, address if address in named else named[0], torch_port),
            _Target(0, address, paddle_port),
        ]

    def _on_nodes(self, address: str, port: int) -> list[_Target]:
        """Several may share a machine."""
        if not self._addresses and (state := wire.read_state(self._store)):
            self._addresses = [slot.address for slot in state.slots][: self._assignment.nnodes]
        nodes = [] if address == self._assignment.address else self._addresses
        return [_Target(node_rank, address, port) for node_rank, each in enumerate(nodes) if each == address]

    def _is_connected(self, own: list[Connection], address: str) -> bool:
        ports = {
            each.remote_port for each in own if (each.state, each.remote_address) == (ESTABLISHED, address)
        }
        return bool(ports.difference(self._store_ports))

    def _try(self, target: _Target, peer: _Peer) -> BlockedPort | None:
        """The node answers between two failed tries, so neither it nor the whole link was down."""
        if not (symptom := connections.obstacle(target.address, target.port, _PROBE_SECONDS)):
            self._open.add(target)
            return None
        if not self._listens(peer, target.port):
            return None
        if not connections.obstacle(target.address, target.port, _PROBE_SECONDS):
            return None
        first, last = peer.free_ports
        is_free = target.port != self._config.master_port and first <= target.port <= last
        use = firewalls.use_of(target.port, *self._master_ports, is_free=is_free)
        ports = f"{first}-{last}" if is_free else ""
        return BlockedPort(self._host, peer.host, target.address, target.port, symptom, use, ports)

    def _peer(self, node_rank: int) -> _Peer:
        try:
            return codec.loads(_Peer, self._keys.get(str(node_rank), timeout=_PEER_PATIENCE))
        except ValueError as error:
            raise StoreError(str(error)) from None

    def _listens(self, peer: _Peer, port: int) -> bool:
        view = queries.ask(self._store, [peer.id], Query("port", str(port))).get(peer.id)
        return view is not None and view.attempt == self._assignment.attempt and view.listens
