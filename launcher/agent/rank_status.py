"""Describes this node's ranks as they are now."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses

from dlaunch.collectives.pmi.server import FINALIZE
from dlaunch.launcher.agent.attempt import Attempt
from dlaunch.launcher.agent.rank import Rank
from dlaunch.launcher.child import system
from dlaunch.launcher.failure import frames
from dlaunch.launcher.failure.views import Frame, RankView, State
from dlaunch.launcher.tasks import in_thread

_CPU_SAMPLE = 0.2
_FAMILY_SEARCHED = 4


def known_views(attempt: Attempt) -> list[RankView]:
    """From the last sample of each rank. It costs them nothing."""
    return [_view(attempt, rank) for rank in attempt.ranks.values()]


async def fresh_views(attempt: Attempt, *, stacks: bool, usage: bool) -> list[RankView]:
    return list(
        await asyncio.gather(*(_fresh_view(attempt, rank, stacks, usage) for rank in attempt.ranks.values()))
    )


async def _fresh_view(attempt: Attempt, rank: Rank, stacks: bool, usage: bool) -> RankView:
    stack: list[Frame] = []
    cpu = memory = None
    if rank.is_running:
        if rank.monitor:
            if not await rank.monitor.sample() and stacks:
                await rank.monitor.force_stack()
            stack = rank.monitor.stack if stacks and not rank.monitor.finished else []
        elif stacks:
            stack = await in_thread(lambda: _stack_from_outside(rank.pid))
        if usage:
            cpu, memory = await _usage(rank.pid)
    view = _view(attempt, rank)
    if rank.is_running and system.is_stopped(rank.pid):
        view = dataclasses.replace(view, state="stopped", collective="")
    return dataclasses.replace(view, stack=stack, cpu_percent=cpu, memory=memory)


def _view(attempt: Attempt, rank: Rank) -> RankView:
    now, monitor = asyncio.get_running_loop().time(), rank.monitor
    state: State = "exited" if rank.status is not None else monitor.state() if monitor else "running"
    collective, since = (
        (monitor.collective, monitor.waiting_since) if monitor and state == "waiting" else ("", now)
    )
    mpi_call = attempt.mpi_call(rank.number)
    if mpi_call == FINALIZE and state != "exited":
        state, collective, since = "finishing", "", now
    elif mpi_call and not collective and state not in ("exited", "finishing"):
        state, collective, since = "waiting", mpi_call, attempt.began
    return RankView(
        rank.number,
        attempt.host,
        rank.pid or None,
        state,
        rank.status,
        collective,
        waited=now - since,
        collectives=(monitor.count or monitor.advances) if monitor else 0,
        idle=now - max(attempt.began, monitor.advanced if monitor else 0),
    )


def _stack_from_outside(pid: int) -> list[Frame]:
    """The rank is a program, such as a shell script that runs Python."""
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        for member in [process, *process.children(recursive=True)][:_FAMILY_SEARCHED]:
            if stack := frames.from_py_spy(member.pid):
                return stack
    return []


async def _usage(pid: int) -> tuple[float | None, int | None]:
    import psutil

    try:
        process = psutil.Process(pid)
        process.cpu_percent()
        await asyncio.sleep(_CPU_SAMPLE)
        return process.cpu_percent(), process.memory_info().rss
    except psutil.Error:
        return None, None
