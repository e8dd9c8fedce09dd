"""The rendezvous in the store: its keys, its envelope, and the election."""

from __future__ import annotations

import json
from typing import TypeVar

from dlaunch.launcher import codec
from dlaunch.launcher.rendezvous.messages import PROTOCOL, LeaderRecord, Node, VersionMismatch
from dlaunch.store import Store

T = TypeVar("T")

SERVED_FOR_KEY = "dlaunch/served-for"  # outside any job's keys: the job whose node serves this store
LEADER_KEY = "lead"
STATE_KEY = "plan"


def job_keys(store: Store, job_id: str) -> Store:
    return store.prefixed(job_prefix(job_id))


def job_prefix(job_id: str) -> str:
    return f"dlaunch/job/{job_id}"


def statuses_box(lead: LeaderRecord) -> str:
    return f"statuses/{lead.epoch}.{lead.leader}"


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


def elect(keys: Store, me: str, silent: LeaderRecord | None) -> LeaderRecord:
    """Who leads now. That is `me` if the post was free, or still held by `silent`."""
    expected, epoch = None, silent.epoch if silent else 0
    while True:
        found = keys.compare_set(LEADER_KEY, expected, codec.dumps(LeaderRecord(epoch + 1, me)))
        try:
            lead = codec.loads(LeaderRecord, found or b"")
        except ValueError:
            lead = LeaderRecord(epoch, "")
        if lead.leader and (lead != silent or lead.leader == me):
            return lead
        expected, epoch = found, lead.epoch


def vacate(keys: Store, lead: LeaderRecord) -> None:
    keys.compare_set(LEADER_KEY, codec.dumps(lead), codec.dumps(LeaderRecord(lead.epoch, "")))
