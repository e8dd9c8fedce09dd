"""Asks the ranks what they are doing, before they are stopped for failures that only point to a peer."""

from __future__ import annotations

import asyncio

from dlaunch.launcher.agent.attempt import Attempt
from dlaunch.launcher.agent.status import rank_status

# It comes out of the ranks' grace. One that is stopped or holds the GIL takes over a second.
_PATIENCE = 2.0


async def inquire(attempt: Attempt) -> None:
    try:
        views = await asyncio.wait_for(rank_status.fresh_views(attempt, stacks=True), _PATIENCE)
    except asyncio.TimeoutError:
        views = rank_status.known_views(attempt)
    for view in views:
        attempt.ranks[view.rank].found_at(view)
