"""A prompt's messages between `dlaunch debug` and an agent, through the job's store.

A prompt runs any code, so each message is signed, with its link, direction and number. The key is the job's
token or its Redis password, or else one that only the node's record has.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hmac
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from dlaunch.launcher import codec
from dlaunch.launcher.tasks import first_of, in_thread
from dlaunch.store import Store, StoreError
from dlaunch.store.housekeeping import purge
from dlaunch.store.mailbox import Mailboxes

T = TypeVar("T")

_HEARTBEAT, _SILENCE = 1.0, 10.0
_SIGNATURE = 32  # bytes
_BATCH = 16  # messages


class StoreLink(Generic[T]):
    def __init__(self, store: Store, link_id: str, key: str, hears: type[T], *, is_agent: bool) -> None:
        self._store, self._hears = store.prefixed(f"debug/{link_id}"), hears
        self._boxes, self._link_id, self._key = Mailboxes(self._store), link_id, key
        self._is_agent = is_agent
        self._inbox, self._outbox = ("in", "out") if is_agent else ("out", "in")
        self._sent = self._received = 0
        self._unsent: list[bytes] = []
        self._has_more = asyncio.Event()
        self._is_closing = False

    @property
    def is_congested(self) -> bool:
        return len(self._unsent) > _BATCH

    def send(self, message: object) -> None:
        self._queue(codec.dumps(message))

    def close(self) -> None:
        """`run` returns once the other end has been told."""
        self._queue(b"end")
        self._is_closing = True

    async def run(self, hear: Callable[[T], None]) -> None:
        """Until either end closes it, the other falls silent, or the store fails."""
        with contextlib.suppress(StoreError):
            await first_of(self._keep_sending(), self._keep_receiving(hear))
            if self._is_agent:
                await in_thread(lambda: purge(self._store))

    def _queue(self, body: bytes) -> None:
        self._unsent.append(self._sign(self._outbox, self._sent, body) + body)
        self._sent += 1
        self._has_more.set()

    def _sign(self, box: str, number: int, body: bytes) -> bytes:
        return hmac.digest(self._key.encode(), f"{self._link_id} {box} {number} ".encode() + body, "sha256")

    async def _keep_sending(self) -> None:
        while self._unsent or not self._is_closing:
            if not self._unsent:
                self._has_more.clear()
                # Before Python 3.12, `wait_for` may swallow our cancellation.
                await first_of(self._has_more.wait(), asyncio.sleep(_HEARTBEAT))
                if not self._unsent:
                    self._queue(b"")
            batch, self._unsent = self._unsent[:_BATCH], self._unsent[_BATCH:]
            await in_thread(functools.partial(self._boxes.post, [(self._outbox, data) for data in batch]))

    async def _keep_receiving(self, hear: Callable[[T], None]) -> None:
        cursor, heard = "", time.monotonic()
        while time.monotonic() - heard < _SILENCE:
            receive = functools.partial(self._boxes.receive, self._inbox, cursor, _HEARTBEAT)
            cursor, messages = await in_thread(receive)
            for data in messages:
                signature, body = data[:_SIGNATURE], data[_SIGNATURE:]
                if not hmac.compare_digest(signature, self._sign(self._inbox, self._received, body)):
                    continue
                self._received, heard = self._received + 1, time.monotonic()
                if body == b"end":
                    return
                if body:
                    hear(codec.loads(self._hears, body))
