"""Connects to a job through its store, and puts questions to its agents."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import field

from dlaunch.launcher.control.lookup import ControlError, FoundJob, NoSuchJob
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.failure.views import NodeView
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.record.entry import Secret
from dlaunch.launcher.rendezvous import queries, wire
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.launcher.rendezvous.state import JobState
from dlaunch.store import Store, StoreDenied, StoreTimeout, StoreUnavailable
from dlaunch.store.address import StoreAddress
from dlaunch.store.housekeeping import connect_with_reserve

_CONNECT_TIMEOUT = 1.0
# For nodes that have in all likelihood gone, and so have no ranks to take time over.
_SHORT_TIMEOUT = 2.0


class JobUnreachable(ControlError):
    """The job may be running, but cannot be asked from here."""


@dataclass(frozen=True)
class ExpectedNode:
    """A node that should answer."""

    host: str
    ranks: Sequence[int] = ()


@dataclass(frozen=True)
class JobClient:
    job_id: str
    address: str
    store: Store  # within the job's prefix
    state: JobState | None
    nodes: dict[str, ExpectedNode]  # by id, the leader first
    timeout: float
    control_keys: dict[str, str] = field(repr=False)  # by node id, from the records that we can read

    def ask(self, node_ids: Sequence[str], query: Query, timeout: float) -> dict[str, NodeView]:
        return queries.ask(self.store, node_ids, query, timeout, self.control_keys)

    def refreshed(self, found: FoundJob) -> JobClient:
        """With the nodes that the job has now."""
        return _read_job(found, self.job_id, self.store, self.address)


@contextlib.contextmanager
def connect_to(found: FoundJob) -> Iterator[JobClient]:
    """Raises JobUnreachable if the store cannot be reached, now or during the block."""
    secret = store_credentials(found)
    try:
        store = _connect(secret, found)
        with contextlib.closing(store):
            yield _make_client(found, store, str(StoreAddress.parse(secret.url)))
    except (StoreUnavailable, StoreTimeout) as error:
        raise JobUnreachable(str(error)) from None


def store_credentials(found: FoundJob) -> Secret:
    if found.named_store:
        return found.named_store
    assert found.run is not None, "a job is found by its store or by its record"
    nodes = [node for node in reversed(found.run.nodes) if node.entry.exit_code is None]
    nodes = [node for node in nodes if node.entry.process.is_alive() is not False]
    for node in nodes:
        here = not node.entry.store_is_local or node.entry.process.shares_our_loopback()
        if here and (secret := node.secret()) and secret.url:
            return secret
    if nodes and nodes[0].entry.store_is_local and nodes[0].seems_alive(found.now):
        raise JobUnreachable(f"its store can be reached only on {nodes[0].entry.view.host}; run this there")
    if any(node.entry.store and node.seems_alive(found.now) and not node.secret() for node in nodes):
        raise JobUnreachable(
            "its token's file is missing or damaged; a running job writes it again within seconds"
        )
    raise JobUnreachable("")


def _connect(secret: Secret, found: FoundJob) -> Store:
    try:
        return connect_with_reserve(secret.url, token=secret.token, timeout=_CONNECT_TIMEOUT)
    except StoreDenied as error:
        if found.named_store:
            raise
        raise JobUnreachable(f"another store has taken its address ({error})") from None


def _make_client(found: FoundJob, store: Store, address: str) -> JobClient:
    job_id = found.job_id or _served_job_id(store, address)
    return _read_job(found, job_id, wire.job_store(store, job_id), address)


def _read_job(found: FoundJob, job_id: str, store: Store, address: str) -> JobClient:
    state, leader = wire.read_state(store), wire.read_leader(store)
    if not (state or leader or found.run):
        raise NoSuchJob(f"the store {address} knows no job {job_id}")
    nodes = {}
    is_over = state is not None and state.phase == "done"
    if leader and not is_over:
        nodes[leader] = ExpectedNode("")
    if state and not is_over:
        departed = set(state.departed)
        for slot, ranks in state.ranks():
            if slot.id not in departed:
                nodes[slot.id] = ExpectedNode(slot.host, ranks)
    # Spares and nodes that wait have no slot; only the record knows them.
    recorded = [node.entry for node in found.run.nodes if node.seems_alive(found.now)] if found.run else []
    for view in (entry.view for entry in recorded if not entry.is_launcher):
        if view.id not in nodes or not nodes[view.id].host:
            nodes[view.id] = ExpectedNode(view.host)
    doubtful = is_over or (found.run is not None and not recorded)
    timeout = _SHORT_TIMEOUT if doubtful else queries.PATIENCE
    return JobClient(job_id, address, store, state, nodes, timeout, _control_keys(found))


def _control_keys(found: FoundJob) -> dict[str, str]:
    control_keys = {}
    for node in found.run.nodes if found.run else ():
        if not node.entry.is_launcher and (secret := node.secret()):
            if not secret.control_key:  # the job has none, and may have thousands of records
                break
            control_keys[node.entry.view.id] = secret.control_key
    return control_keys


def _served_job_id(store: Store, address: str) -> str:
    if (job_id := wire.served_for(store)) is None:
        raise RequestError(f"many jobs may use the store {address}, so give the job's id too")
    return job_id
