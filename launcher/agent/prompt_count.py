"""What the nodes of an attempt know of each other's prompts: two counters in the store."""

from __future__ import annotations

from dlaunch.launcher.agent.attempt import Attempt
from dlaunch.launcher.tasks import in_thread
from dlaunch.store import Store, StoreError

# One counter holds how many nodes have prompts now, and in multiples of this how often one has had none left.
_ENDED = 1 << 20


class PromptCount:
    def __init__(self, store: Store, attempt: Attempt) -> None:
        self._store = store.prefixed(f"{attempt.assignment.key_prefix}/prompts")
        self._seen = {"nodes": 0, "attended": 0}

    async def add_node(self) -> None:
        await self._add("nodes", 1)

    async def remove_node(self) -> None:
        await self._add("nodes", _ENDED - 1)

    async def had_any(self) -> bool:
        """Has any rank been at a prompt since the last call?"""
        return await self._add("nodes", 0) or self._seen["nodes"] % _ENDED > 0

    async def is_attended(self, *, here: bool) -> bool:
        """Has a user been at any of them since the last call?"""
        return await self._add("attended", int(here)) or here

    async def _add(self, key: str, amount: int) -> bool:
        """Whether it has changed."""
        before = self._seen[key]
        try:
            self._seen[key] = await in_thread(lambda: self._store.add(key, amount))
        except StoreError:  # the rendezvous judges the store
            return False
        return self._seen[key] != before
