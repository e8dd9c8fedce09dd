"""The rendezvous in the store: its keys, its envelope, and the election."""

from __future__ import annotations

import functools
import json
import os
import threading
from collections.abc import Iterator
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
        envelope = json.loads(data or b"")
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


def served_by(store: Store) -> Node:
    """Its id, host and address. They are empty if no node serves this store."""
    keys = (SERVER_ID_KEY, SERVED_BY_KEY, SERVER_ADDRESS_KEY)
    node_id, host, address = (os.fsdecode(read(store, key) or b"") for key in keys)
    return Node(node_id, host, 0, address=address)


def join_instance(store: Store) -> bytes:
    instance = store.compare_set(INSTANCE_KEY, None, os.urandom(8)) or b""
    store.compare_set(INSTANCE_KEY, instance, instance)  # an earlier job's may be about to expire
    return instance


def end_instance(store: Store, instance: bytes | None) -> None:
    if instance is not None:
        store.compare_set(INSTANCE_KEY, instance, os.urandom(8))


def elect_in(store: Store, instance: bytes, me: str, silent: LeaderRecord | None) -> LeaderRecord | None:
    """None if the store has lost the job's keys, before the election or during it."""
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
