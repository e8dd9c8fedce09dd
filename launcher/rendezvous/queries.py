"""Questions and commands to a job's agents, through the store: from `dlaunch status`, or from each other."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from dlaunch.launcher import codec
from dlaunch.launcher.failure.views import NodeView
from dlaunch.launcher.rendezvous import wire
from dlaunch.launcher.rendezvous.auth import sign
from dlaunch.launcher.rendezvous.messages import LeaderRecord
from dlaunch.launcher.rendezvous.state import JobState
from dlaunch.store import Store, StoreTimeout
from dlaunch.store.housekeeping import purge
from dlaunch.store.mailbox import Mailboxes

# An agent takes a few seconds over a rank that does not answer.
PATIENCE = 8.0


@dataclass(frozen=True)
class Query:
    kind: Literal["progress", "status", "stacks", "stop", "notice"]
    text: str = ""  # a notice to show, or who asks for the stop
    reply_to: str = ""
    proof: str = ""  # for a node whose store is open: see control/proof.py


def box(node_id: str) -> str:
    return f"queries/{node_id}"


def read_state(keys: Store) -> JobState | None:
    try:
        plan = wire.decode(JobState, keys.get(wire.STATE_KEY, timeout=0))
    except StoreTimeout:
        return None
    return plan if isinstance(plan, JobState) else None


def read_leader(keys: Store) -> str:
    try:
        return codec.loads(LeaderRecord, keys.get(wire.LEADER_KEY, timeout=0)).leader
    except (StoreTimeout, ValueError):
        return ""


def tell(keys: Store, node_ids: Sequence[str], query: Query) -> None:
    Mailboxes(keys).post([(box(node_id), codec.dumps(query)) for node_id in node_ids])


def ask(
    keys: Store,
    node_ids: Sequence[str],
    query: Query,
    patience: float = PATIENCE,
    control_keys: Mapping[str, str] | None = None,
) -> dict[str, NodeView]:
    """The answers that came in time, by node id."""
    folder = f"answers/{os.urandom(6).hex()}"
    reply_to = f"{folder}/all"

    def request(node_id: str) -> bytes:
        key = (control_keys or {}).get(node_id)
        proof = sign(key, query.kind, reply_to) if key else ""
        return codec.dumps(dataclasses.replace(query, reply_to=reply_to, proof=proof))

    Mailboxes(keys).post([(box(node_id), request(node_id)) for node_id in node_ids])
    answers: dict[str, NodeView] = {}
    cursor, deadline = "", time.monotonic() + patience
    while len(answers) < len(node_ids) and (left := deadline - time.monotonic()) > 0:
        cursor, messages = Mailboxes(keys).receive(reply_to, cursor, left)
        answers.update((view.id, view) for view in (codec.loads(NodeView, data) for data in messages))
    if query.kind != "stop":  # by now the store may have gone with the job
        purge(keys.prefixed(folder))
    return answers
