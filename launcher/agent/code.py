"""Where a node's code is sent to it, as by `--sync`: updates it between attempts, and for a restart."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from dlaunch.launcher.agent.interface import RestartRequested
from dlaunch.launcher.agent.store.store_host import StoreHost
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.launcher.tasks import in_thread
from dlaunch.store import Store

_ANSWER_PATIENCE = 1.0  # `dlaunch restart` waits 2 s for a node


class CodeSource(Protocol):
    """Both calls block. `store` is the job's."""

    def update(self, store: Store, assignment: Assignment) -> None:
        """No rank runs on any node. Put this attempt's code in place: the same on all of them."""

    def renew(self, store: Store, assignment: Assignment, sources: list[str]) -> str:
        """Have later attempts run the code as it is now. Returns why not, such as an error in `sources`."""


class CodeUpdater:
    def __init__(
        self, source: CodeSource, store: StoreHost, post: Callable[[RestartRequested], None]
    ) -> None:
        self._source, self._store, self._post = source, store, post
        self._is_new = True
        self._renewals: dict[str, asyncio.Future[str]] = {}  # by asker

    async def update(self, assignment: Assignment, imports_done: Callable[[], Awaitable[None]]) -> None:
        # A node that joins late may still be importing the first code, and would not notice the change.
        if self._is_new and assignment.attempt > 0:
            await imports_done()
        self._is_new = False
        await in_thread(lambda: self._source.update(self._store.job_store, assignment))

    async def renew(self, asker: str, assignment: Assignment, sources: list[str]) -> str | None:
        """Then it restarts, or returns why not. None while that takes its time: the asker asks again."""
        if asker not in self._renewals:
            self._renewals[asker] = asyncio.ensure_future(self._renew(assignment, sources))
        done, _ = await asyncio.wait([self._renewals[asker]], timeout=_ANSWER_PATIENCE)
        return self._renewals.pop(asker).result() if done else None

    async def _renew(self, assignment: Assignment, sources: list[str]) -> str:
        refusal = await in_thread(lambda: self._source.renew(self._store.job_store, assignment, sources))
        if not refusal:
            self._post(RestartRequested())
        return refusal
