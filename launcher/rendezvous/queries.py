"""Questions and commands to a job's agents, through the store: from `dlaunch status`, or from each other.

On a store that is open to anyone, a node obeys only those who can read the key in its record. The key never
enters the store: a request carries a signature, which is good for one use.
"""

from __future__ import annotations

import dataclasses
import hmac
import os
from collections.abc import Mapping, Sequence
from typing import Literal

from dlaunch.launcher import codec
from dlaunch.launcher.failure.views import NodeView
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous import wire
from dlaunch.store import Store
from dlaunch.store.housekeeping import purge
from dlaunch.store.mailbox import Mailboxes
from dlaunch.store.retry import Deadline

# An agent takes a few seconds over a rank that does not answer.
PATIENCE = 8.0
_ANSWERS_PER_SECOND = 500  # that the store and the asker can be counted on to take
REFUSAL = (
    "it runs without a token, so anyone could be asking, and a node obeys only those who can read its "
    "record. Run this on the node, as the job's user; or start jobs with the same DLAUNCH_TOKEN on every node"
)
_GUARDED = ("stop", "restart", "stacks", "profile", "logs", "debug")


@dataclass(frozen=True)
class Query:
    kind: Literal[
        "progress",
        "waits",
        "status",
        "stacks",
        "stop",
        "restart",
        "stall",
        "message",
        "notice",
        "port",
        "profile",
        "work",
        "slow",
        "spawn",
        "logs",
        "debug",
    ]
    text: str = (
        ""  # of the stall, message, notice or finding; who asks to stop or restart; the port; or the spawn
    )
    reply_to: str = ""
    proof: str = ""
    ranks: tuple[int, ...] = ()  # to profile; or to leave out of the slowest
    seconds: float = 0.0  # for how long; the asker adds them to its patience
    steps: tuple[int, int] = (0, 0)  # whose work is asked for: after the first, up to the second
    role: str = ""  # of those steps


def box(node_id: str) -> str:
    """That of its orders, which saves each node a connection."""
    return wire.orders_box(node_id)


def tell(store: Store, node_ids: Sequence[str], query: Query) -> None:
    Mailboxes(store).post([(box(node_id), codec.dumps(query)) for node_id in node_ids])


def ask(
    store: Store,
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

    Mailboxes(store).post([(box(node_id), request(node_id)) for node_id in node_ids])
    answers: dict[str, NodeView] = {}
    cursor, deadline = "", Deadline(patience + len(node_ids) // _ANSWERS_PER_SECOND)
    while len(answers) < len(node_ids) and deadline.left:
        cursor, messages = Mailboxes(store).receive(reply_to, cursor, deadline.left)
        answers.update((view.id, view) for view in (codec.loads(NodeView, data) for data in messages))
    if query.kind == "port" and answers:  # every node asks this, and a purge looks at all nodes' keys
        Mailboxes(store).receive(reply_to, cursor, 0)
    elif query.kind != "stop":  # by now the store may have gone with the job
        purge(store.prefixed(folder))
    return answers


def sign(key: str, kind: str, reply_to: str) -> str:
    return hmac.new(key.encode(), f"{kind} {reply_to}".encode(errors="replace"), "sha256").hexdigest()


class RequestVerifier:
    """Without a key it admits all: the store has then checked the asker, or the user wants it open."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._used: set[str] = set()

    def admits(self, kind: str, reply_to: str, proof: str) -> bool:
        if not self._key or kind not in _GUARDED:
            return True
        expected = sign(self._key, kind, reply_to)
        if proof in self._used or not hmac.compare_digest(proof.encode(errors="replace"), expected.encode()):
            return False
        self._used.add(proof)
        return True
