"""Reaches a job through its store, and puts questions to its agents."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dlaunch.launcher.control.errors import NoSuchJob, OutOfReach
from dlaunch.launcher.control.lookup import Target
from dlaunch.launcher.errors import UsageError
from dlaunch.launcher.failure.views import NodeView
from dlaunch.launcher.record.entry import Secret
from dlaunch.launcher.rendezvous import queries, wire
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.launcher.rendezvous.state import JobState
from dlaunch.store import Store, StoreDenied, StoreTimeout, StoreUnavailable, connect
from dlaunch.store.address import StoreAddress

_CONNECT = 1.0
# For nodes that have in all likelihood gone, and so have no ranks to take time over.
_SHORT_PATIENCE = 2.0


@dataclass(frozen=True)
class Expected:
    """A node that should answer."""

    host: str
    ranks: range = range(0)


@dataclass(frozen=True)
class Contact:
    job_id: str
    store: str
    keys: Store
    plan: JobState | None
    nodes: dict[str, Expected]  # by id, the leader first
    patience: float
    control_keys: dict[str, str] = field(repr=False)  # by node id, from the records that we can read

    def ask(self, node_ids: Sequence[str], query: Query, patience: float) -> dict[str, NodeView]:
        return queries.ask(self.keys, node_ids, query, patience, self.control_keys)


@contextlib.contextmanager
def reach(target: Target) -> Iterator[Contact]:
    """Raises OutOfReach if the store cannot be reached, now or during the block."""
    secret = _way_in(target)
    try:
        store = _connect(secret, target)
        with contextlib.closing(store):
            yield _roll(target, store, str(StoreAddress.parse(secret.url)))
    except (StoreUnavailable, StoreTimeout) as error:
        raise OutOfReach(str(error)) from None


def _way_in(target: Target) -> Secret:
    if target.named_store:
        return target.named_store
    assert target.run is not None, "a job is found by its store or by its record"
    nodes = [node for node in reversed(target.run.nodes) if node.entry.exit_code is None]
    nodes = [node for node in nodes if node.entry.process.is_alive() is not False]
    for node in nodes:
        here = not node.entry.store_is_local or node.entry.process.shares_our_loopback()
        if here and (secret := node.secret()) and secret.url:
            return secret
    if nodes and nodes[0].entry.store_is_local and nodes[0].seems_alive(target.now):
        raise OutOfReach(f"its store can be reached only on {nodes[0].entry.view.host}; run this there")
    raise OutOfReach("")


def _connect(secret: Secret, target: Target) -> Store:
    try:
        return connect(secret.url, token=secret.token, timeout=_CONNECT)
    except StoreDenied as error:
        if target.named_store:
            raise
        raise OutOfReach(f"another store has taken its address ({error})") from None


def _roll(target: Target, store: Store, address: str) -> Contact:
    job_id = target.job_id or _served_job(store, address)
    keys = wire.job_keys(store, job_id)
    plan, leader = queries.read_state(keys), queries.read_leader(keys)
    if not (plan or leader or target.run):
        raise NoSuchJob(f"the store {address} knows no job {job_id}")
    nodes = {}
    is_over = plan is not None and plan.phase == "done"
    if leader and not is_over:
        nodes[leader] = Expected("")
    if plan and not is_over:
        first = 0
        for seat in plan.slots:
            if seat.id not in plan.departed:
                nodes[seat.id] = Expected(seat.host, range(first, first + seat.nproc))
            first += seat.nproc
    # Spares and nodes that wait have no seat; only the record knows them.
    recorded = (
        [node.entry.view for node in target.run.nodes if node.seems_alive(target.now)] if target.run else []
    )
    for view in recorded:
        if view.id not in nodes or not nodes[view.id].host:
            nodes[view.id] = Expected(view.host)
    doubtful = is_over or (target.run is not None and not recorded)
    patience = _SHORT_PATIENCE if doubtful else queries.PATIENCE
    return Contact(job_id, address, keys, plan, nodes, patience, _control_keys(target))


def _control_keys(target: Target) -> dict[str, str]:
    control_keys = {}
    for node in target.run.nodes if target.run else ():
        if secret := node.secret():
            if not secret.control_key:  # the job has none, and may have thousands of records
                break
            control_keys[node.entry.view.id] = secret.control_key
    return control_keys


def _served_job(store: Store, address: str) -> str:
    try:
        return store.get(wire.SERVED_FOR_KEY, timeout=0).decode(errors="replace")
    except StoreTimeout:
        raise UsageError(f"many jobs may use the store {address}, so give the job's id too") from None
