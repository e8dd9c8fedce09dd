"""Waits for keys on behalf of all of a node's ranks."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Sequence

from dlaunch.launcher.tasks import Tasks, in_thread
from dlaunch.store import Store, StoreError, StoreTimeout
from dlaunch.store.retry import backoff

# A wait in the store cannot be withdrawn, so it goes in rounds. They grow, which keeps the waits that
# clients have given up about as few as the clients.
_FIRST_ROUND, _LONGEST_ROUND = 0.2, 30.0


class KeyWatch:
    """A key takes one thread and one connection, however many wait for it."""

    def __init__(self, store: Store, tasks: Tasks) -> None:
        self._store, self._tasks = store, tasks
        self._waiters: dict[str, set[asyncio.Event]] = {}

    async def any_of(self, keys: Sequence[str]) -> None:
        """The key may be gone again, or the store may have failed, so the caller must look for itself."""
        woken = asyncio.Event()
        for key in keys:
            if key not in self._waiters:
                self._waiters[key] = set()
                self._tasks.start(self._watch(key))
            self._waiters[key].add(woken)
        try:
            await woken.wait()
        finally:
            for key in keys:
                self._waiters.get(key, set()).discard(woken)

    async def until(self, key: str) -> None:
        while not self._exists(key, 0):
            await self.any_of([key])

    async def _watch(self, key: str) -> None:
        with contextlib.suppress(StoreError):
            for seconds in backoff(_FIRST_ROUND, _LONGEST_ROUND):
                if not self._waiters[key] or await in_thread(functools.partial(self._exists, key, seconds)):
                    break
        for woken in self._waiters.pop(key):
            woken.set()

    def _exists(self, key: str, seconds: float) -> bool:
        try:
            self._store.wait([key], seconds)
        except StoreTimeout:
            return False
        return True
