"""Describes this node's ranks as they are now."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses

from dlaunch.launcher.agent.attempt import Attempt
from dlaunch.launcher.agent.rank import Rank
from dlaunch.launcher.agent.waits import in_thread
from dlaunch.launcher.child import system
from dlaunch.launcher.failure import frames
from dlaunch.launcher.failure.views import Frame, RankView, State

_CPU_SAMPLE = 0.2
_FAMILY_SEARCHED = 4


def known_views(attempt: Attempt) -> list[RankView]:
    """From the last look at each rank. It costs them nothing."""
    return [_view(attempt, rank) for rank in attempt.ranks]


async def fresh_views(attempt: Attempt, *, stacks: bool, usage: bool) -> list[RankView]:
    return list(await asyncio.gather(*(_fresh_view(attempt, rank, stacks, usage) for rank in attempt.ranks)))


async def _fresh_view(attempt: Attempt, rank: Rank, stacks: bool, usage: bool) -> RankView:
    stack: list[Frame] = []
    cpu = memory = None
    if rank.pid and rank.is_running:
        if rank.observer:
            if not await rank.observer.look() and stacks:
                await rank.observer.force_stack()
            stack = rank.observer.stack if stacks and not rank.observer.finished else []
        elif stacks:
            pid = rank.pid
            stack = await in_thread(lambda: _stack_from_outside(pid))
        if usage:
            cpu, memory = await _usage(rank.pid)
    view = _view(attempt, rank)
    if rank.pid and rank.is_running and system.is_stopped(rank.pid):
        view = dataclasses.replace(view, state="stopped", collective="")
    return dataclasses.replace(view, stack=stack, cpu_percent=cpu, memory=memory)


def _view(attempt: Attempt, rank: Rank) -> RankView:
    now, observer = asyncio.get_running_loop().time(), rank.observer
    state: State = "exited" if rank.status is not None else observer.state() if observer else "running"
    collective, since = (
        (observer.collective, observer.waiting_since) if observer and state == "waiting" else ("", now)
    )
    starting_mpi = attempt.pmi.waiting.get(rank.number - attempt.place.first_rank) if attempt.pmi else None
    if starting_mpi is not None and not collective and state not in ("exited", "finishing"):
        state, collective, since = "waiting", "MPI_Init", max(starting_mpi, attempt.began)
    return RankView(
        rank.number,
        attempt.host,
        rank.pid,
        state,
        rank.status,
        collective,
        waited=now - since,
        collectives=(observer.count or observer.advances) if observer else 0,
        idle=now - max(attempt.began, observer.advanced if observer else 0),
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
