"""Answers the queries that reach this node."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from typing import Any

from dlaunch.launcher import codec
from dlaunch.launcher.failure.views import NodeView
from dlaunch.launcher.rendezvous import queries
from dlaunch.launcher.rendezvous.leading import persist
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.store import Store, StoreError
from dlaunch.store.mailbox import Mailboxes

_WAIT = 60.0


def open_desk(
    loop: asyncio.AbstractEventLoop,
    keys: Store,
    node_id: str,
    answer: Callable[[Query], Coroutine[Any, Any, NodeView]],
) -> None:
    """`answer` runs on the event loop. The desk closes with the store."""
    boxes = Mailboxes(keys)

    def serve(query: Query) -> None:
        view = asyncio.run_coroutine_threadsafe(answer(query), loop).result()
        if query.reply_to:
            boxes.post([(query.reply_to, codec.dumps(view))])

    def listen() -> None:
        cursor = ""
        with contextlib.suppress(StoreError):
            while True:
                cursor, messages = persist(
                    lambda: boxes.receive(queries.box(node_id), cursor, _WAIT),  # noqa: B023
                    threading.Event(),
                )
                for data in messages:
                    # Not a query; or the job ended, or the store dropped, meanwhile.
                    with contextlib.suppress(ValueError, RuntimeError, StoreError, CancelledError):
                        serve(codec.loads(Query, data))

    threading.Thread(target=listen, name="dlaunch-desk", daemon=True).start()
