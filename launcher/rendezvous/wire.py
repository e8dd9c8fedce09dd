"""The rendezvous in the store: its keys, its envelope, and the election."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator, Mapping
from typing import TypeVar

from dlaunch.launcher import codec
from dlaunch.launcher.rendezvous.messages import PROTOCOL, LeaderRecord, Node, Status, VersionMismatch
from dlaunch.launcher.rendezvous.state import JobState
from dlaunch.store import Store, StoreTimeout
from dlaunch.store.mailbox import Mailboxes
from dlaunch.store.retry import persist

T = TypeVar("T")

SERVED_FOR_KEY = "dlaunch/served-for"  # outside any job's keys: the job whose node serves this store
SERVED_BY_KEY = "dlaunch/served-by"  # that node's host
SERVER_ID_KEY = "dlaunch/server-id"  # its id
SERVER_ADDRESS_KEY = "dlaunch/server-address"  # the address of its own at which the others arrive
FILE_LIMIT_KEY = "dlaunch/file-limit"  # how many files the TCP store's process may open
INSTANCE_KEY = "instance"  # random, and another as soon as the job's keys are not what they were
LEADER_KEY = "lead"
STATE_KEY = "plan"


def job_store(store: Store, job_id: str) -> Store:
    return store.prefixed(job_prefix(job_id))


def job_prefix(job_id: str) -> str:
    return f"dlaunch/job/{job_id}"


def statuses_box(leader: LeaderRecord) -> str:
    return f"statuses/{leader.epoch}.{leader.leader}"


def orders_box(node_id: str) -> str:
    return f"orders/{node_id}"


def encode(sender: Node, body: object) -> bytes:
    """The envelope and `LeaderRecord` must stay the same in every protocol version."""
    return codec.dumps({"protocol": PROTOCOL, "sender": sender.id, "host": sender.host, "body": body})


def decode(kind: type[T], data: bytes | None) -> T | VersionMismatch | None:
    """None for anything that is not such a message."""
    try:
        envelope = codec.parse(data or b"")
        if envelope["protocol"] != PROTOCOL:
            return codec.build(VersionMismatch, envelope)
        return codec.build(kind, envelope["body"])
    except (ValueError, KeyError, TypeError):
        return None


def send_status(store: Store, leader: LeaderRecord, status: Status) -> None:
    Mailboxes(store).post([(statuses_box(leader), encode(status.node, status))])


def listen(store: Store, box: str, cancelled: threading.Event) -> Iterator[bytes]:
    """The messages of a box, through any outage, until the store is closed."""
    boxes, cursor = Mailboxes(store), ""
    while True:
        cursor, messages = persist(functools.partial(boxes.receive, box, cursor), cancelled)
        yield from messages


def read(store: Store, key: str) -> bytes | None:
    try:
        return store.get(key, timeout=0)
    except StoreTimeout:
        return None


def read_state(store: Store) -> JobState | None:
    state = decode(JobState, read(store, STATE_KEY))
    return state if isinstance(state, JobState) else None


def read_leader(store: Store) -> str:
    return read_leader_record(store).leader


def read_leader_record(store: Store) -> LeaderRecord:
    try:
        return codec.loads(LeaderRecord, read(store, LEADER_KEY) or b"")
    except ValueError:
        return LeaderRecord(0, "")


def served_for(store: Store) -> str | None:
    """The job whose node serves this store."""
    return None if (job_id := read(store, SERVED_FOR_KEY)) is None else job_id.decode(errors="replace")


def server_facts(store: Store) -> dict[str, str]:
    """Those that it has, by their keys. Every node asks, so they come in one request, or two."""
    keys = [SERVED_FOR_KEY, SERVER_ID_KEY, SERVED_BY_KEY, SERVER_ADDRESS_KEY, FILE_LIMIT_KEY]
    while keys:
        try:
            return dict(zip(keys, map(os.fsdecode, store.multi_get(keys, timeout=0)), strict=True))
        except StoreTimeout as absent:
            keys = [key for key in keys if key not in absent.missing]
    return {}


def served_by(facts: Mapping[str, str]) -> Node:
    """Its id, host and address. They are empty if no node serves this store."""
    node_id, host, address = (
        facts.get(key, "") for key in (SERVER_ID_KEY, SERVED_BY_KEY, SERVER_ADDRESS_KEY)
    )
    return Node(node_id, host, 0, address=address)


def join_instance(store: Store) -> bytes:
    return store.compare_set(INSTANCE_KEY, None, os.urandom(8)) or b""


def renew_instance(store: Store) -> bytes | None:
    """An earlier job's may be about to expire."""
    instance = read(store, INSTANCE_KEY)
    return instance and store.compare_set(INSTANCE_KEY, instance, instance)


def end_instance(store: Store, instance: bytes | None) -> None:
    if instance is not None:
        store.compare_set(INSTANCE_KEY, instance, os.urandom(8))


def elect_in(store: Store, instance: bytes, me: str, silent: LeaderRecord | None) -> LeaderRecord | None:
    """None if the store has lost the job's keys, before the election or during it."""
    leader: LeaderRecord | None = None if silent else read_leader_record(store)
    if not (leader and leader.leader):
        leader = elect(store, me, silent) if read(store, INSTANCE_KEY) == instance else None
    return leader if read(store, INSTANCE_KEY) == instance else None


def elect(store: Store, me: str, silent: LeaderRecord | None) -> LeaderRecord:
    """Who leads now. That is `me` if nobody did, or `silent` still does.

    The epoch never goes back for a node, though the store may have started again from nothing.
    """
    least = silent.epoch if silent else 0
    expected, epoch = None, least
    while True:
        found = store.compare_set(LEADER_KEY, expected, codec.dumps(LeaderRecord(epoch + 1, me)))
        try:
            leader = codec.loads(LeaderRecord, found or b"")
        except ValueError:
            leader = LeaderRecord(epoch, "")
        if leader.leader and (leader.epoch > least or (leader == silent and leader.leader == me)):
            return leader
        expected, epoch = found, max(least, leader.epoch)


def vacate(store: Store, leader: LeaderRecord) -> None:
    store.compare_set(LEADER_KEY, codec.dumps(leader), codec.dumps(LeaderRecord(leader.epoch, "")))
