"""`--post-mortem`: which of the ranks that have raised gets the prompt."""

from __future__ import annotations

import asyncio
import contextlib

from dlaunch.launcher.agent.attempt import AgentServices, Attempt
from dlaunch.launcher.agent.ranks.rank import Rank
from dlaunch.launcher.tasks import in_thread
from dlaunch.store import StoreError

_HALT_PATIENCE = 1.5


async def is_due(services: AgentServices, attempt: Attempt, rank: Rank) -> bool:
    """Only the job's first cause, and only if no restart is to follow."""
    causes = [each for each in attempt.ranks.values() if each.failure and each.failure.blame == "cause"]
    if rank not in causes or not rank.failure:
        return False
    if rank.world.group().restarts_alone:  # the coordinator either grants that, or halts
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(attempt.halted.wait(), _HALT_PATIENCE)
        if not attempt.halt:
            return False
    elif min(causes, key=lambda each: each.failed_at) is not rank or (
        rank.failure.retry and attempt.assignment.restarts < services.config.rendezvous.max_restarts
    ):
        return False
    store, key = services.store.job_store, f"{attempt.assignment.key_prefix}/post-mortem"
    ours = str(rank.number).encode()
    try:
        return await in_thread(lambda: store.compare_set(key, None, ours)) == ours
    except StoreError:
        return True
