"""`restart = "rank"`: clears away what a failed rank has left, so that it can start again."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal

from dlaunch.launcher.agent.attempt import AgentServices, Attempt
from dlaunch.launcher.agent.monitors import activity
from dlaunch.launcher.agent.supervision.supervisor_messages import ClearRank, RankCleared
from dlaunch.launcher.tasks import in_thread
from dlaunch.store.retry import Deadline, backoff

_KILL_PATIENCE = 5.0  # a process that is stuck in a driver survives SIGKILL


async def clear_rank(services: AgentServices, attempt: Attempt, request: ClearRank) -> None:
    """Its children may hold its port and its device."""
    rank = attempt.ranks[request.rank]
    deadline, pauses = Deadline(_KILL_PATIENCE), backoff(0.01, 0.2)
    while rank.pid and deadline.left and (left := await in_thread(lambda: activity.session_of(rank.pid))):
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        await asyncio.sleep(next(pauses))
    rank.world.renew(request.restarts)
    services.spawner.own_shared_memory(rank.world.shm_prefixes)
    services.post(RankCleared(request.rank))
