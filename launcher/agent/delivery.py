"""Gets each signal to each rank exactly once."""

from __future__ import annotations

import asyncio
import math
import os
from collections.abc import Callable

from dlaunch.launcher.agent.spawner import Spawner

_SCHEDULERS_TURN = 0.3
_SAME_SIGNAL = 1.0


def unless_broadcast(spawner: Spawner, signum: int, then: Callable[[bool], None]) -> None:
    """Calls `then(needed)`, where `needed` says whether the ranks still lack the signal.

    Slurm signals a task's descendants too, unless it tracks them by process group, and `kill` on the
    agent does not. The guardian is such a descendant: if it got the signal, so did the ranks.
    """
    if "SLURM_JOB_ID" not in os.environ:
        then(True)
        return
    loop = asyncio.get_running_loop()

    def decide() -> None:
        then(loop.time() - spawner.signals_seen.pop(signum, -math.inf) > _SCHEDULERS_TURN + _SAME_SIGNAL)

    loop.call_later(_SCHEDULERS_TURN, decide)
