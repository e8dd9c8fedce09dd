"""Describes this node's ranks as they are now."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses

from dlaunch.collectives.pmi.server import FINALIZE, INIT
from dlaunch.launcher.agent.attempt import Attempt
from dlaunch.launcher.agent.ranks.rank import Rank
from dlaunch.launcher.agent.ranks.rank_monitor import RankMonitor
from dlaunch.launcher.agent.store.torch_gateway import JOIN
from dlaunch.launcher.child import channel, system
from dlaunch.launcher.failure import frames
from dlaunch.launcher.failure.views import Frame, RankView, State, Wait
from dlaunch.launcher.tasks import in_thread

_BRIEF_PATIENCE = 0.3
_FAMILY_SEARCHED = 4


def known_views(attempt: Attempt) -> list[RankView]:
    """From the last sample of each rank. It costs them nothing."""
    return [_view(attempt, rank) for rank in attempt.ranks.values()]


async def fresh_views(attempt: Attempt, *, stacks: bool) -> list[RankView]:
    return list(
        await asyncio.gather(*(_fresh_view(attempt, rank, stacks) for rank in attempt.ranks.values()))
    )


async def wait_views(attempt: Attempt) -> list[RankView]:
    """With each rank's wait, which is measured from one call of this to the next."""
    return list(await asyncio.gather(*(_wait_view(attempt, rank) for rank in attempt.ranks.values())))


async def _fresh_view(attempt: Attempt, rank: Rank, stacks: bool) -> RankView:
    stack: list[Frame] = []
    if rank.is_running:
        if rank.monitor:
            request = channel.WITH_CALL if stacks else channel.SAMPLE
            if not await rank.monitor.sample(request=request) and stacks:
                await rank.monitor.force_stack()
            stack = rank.monitor.stack if stacks and not rank.monitor.finished else []
        elif stacks:
            from dlaunch.launcher.agent.status import sampler

            stack = await sampler.main_stack(rank) or await in_thread(lambda: _stack_from_outside(rank.pid))
    view = _view(attempt, rank)
    if rank.is_running and system.is_stopped(rank.pid):
        view = dataclasses.replace(view, state="stopped", collective="")
    elif stacks and rank.monitor and view.state == "waiting":
        view = _with_call(view, rank.monitor)
    return dataclasses.replace(view, stack=stack)


def _view(attempt: Attempt, rank: Rank) -> RankView:
    now, monitor = asyncio.get_running_loop().time(), rank.monitor
    collective, since = _call_of(attempt, rank)
    state: State = "finishing" if collective == FINALIZE else "waiting" if collective else "running"
    state = "exited" if rank.status is not None else monitor.state() if monitor else state
    state = "debugger" if rank.is_at_prompt and rank.is_running else state
    view = RankView(
        rank.number,
        attempt.host,
        rank.pid or None,
        state,
        rank.status,
        collective if state == "waiting" else "",
        waited=now - since if state == "waiting" else 0.0,
        collectives=(monitor.count or monitor.advances) if monitor else 0,
        idle=now - max(attempt.held_up, monitor.advanced if monitor else 0),
        has_left=state == "exited" or collective == FINALIZE or bool(monitor and monitor.has_retired),
        role=rank.world.role,
        offset=rank.world.offset,
        program=rank.world.program_name(rank.number),
        ended_with_job=state == "exited" and rank.was_signalled and attempt.is_complete,
    )
    return attempt.steps.with_steps(view, attempt.held_up)


def _call_of(attempt: Attempt, rank: Rank) -> tuple[str, float]:
    """Where it waits for other ranks, and since when."""
    monitor, mpi_call = rank.monitor, rank.world.mpi_call(rank.number)
    if mpi_call and (monitor is None or monitor.collective == mpi_call):
        return mpi_call, rank.world.in_mpi_call_since(rank.number)
    if monitor:
        return monitor.collective, monitor.waiting_since
    since = rank.world.joining_torch_since(rank.number)
    return ("", 0.0) if since is None else (JOIN, since)


def _with_call(view: RankView, monitor: RankMonitor) -> RankView:
    """An asynchronous call was made elsewhere than where the rank waits for it."""
    if called_at := monitor.wait.get("called_at"):
        return dataclasses.replace(
            view, call=view.collective, called_at=frames.place(frames.build([(*called_at, "")]))
        )
    if call := monitor.torch_call:
        return dataclasses.replace(
            view,
            collective=call["name"] if view.collective == "wait" else view.collective,
            call=call["name"] + call["terms"],
            called_at=frames.place(frames.build(call["stack"])),
        )
    return view


async def _wait_view(attempt: Attempt, rank: Rank) -> RankView:
    from dlaunch.launcher.agent.ranks.page_watch import PageWatch

    monitor, wait = rank.monitor, None
    if rank.is_running:
        has_answered = monitor is not None and await monitor.sample(_BRIEF_PATIENCE, channel.WITH_PEERS)
        now, (name, since) = asyncio.get_running_loop().time(), _call_of(attempt, rank)
        pages = attempt.page_watches.setdefault(rank.number, PageWatch(rank.pid))
        # A Python rank's MPI_Finalize waits for no exited one.
        if name == rank.world.mpi_call(rank.number) == INIT or (name and monitor is None):
            wait = Wait(name, now - since, now - since, needs_all=name == INIT)
        elif monitor is None and rank.world.uses_mpi():
            if (seconds := await in_thread(lambda: pages.in_one_mpi_call(now))) is not None:
                wait = Wait("an MPI call", seconds, seconds)
        elif monitor and name not in ("", FINALIZE, "a commit") and not monitor.wait.get("may_end"):
            if not has_answered:  # Paddle waits with the GIL held
                await monitor.force_stack(unless_stopped=True)
            if monitor.collective and now - (since := monitor.waiting_since) >= _BRIEF_PATIENCE:
                quiet = await in_thread(lambda: pages.quiet_for(now, since))
                peers, needs_all = monitor.wait.get("peers"), monitor.wait.get("needs_all", False)
                is_everyone = peers and len(peers) == rank.world.assignment.world_size
                peers = peers and [rank.world.offset + peer for peer in peers]
                peers, has_threads = None if is_everyone else peers, monitor.threads.get("has_own", False)
                wait = Wait(monitor.collective, now - since, quiet, peers, needs_all, has_threads)
                wait = dataclasses.replace(wait, is_remote=monitor.wait.get("is_remote", False))
    is_frozen = wait and system.is_stopped(rank.pid)
    return dataclasses.replace(_view(attempt, rank), wait=None if is_frozen else wait)


def _stack_from_outside(pid: int) -> list[Frame]:
    """The rank is a program, such as a shell script that runs Python."""
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        for member in [process, *process.children(recursive=True)][:_FAMILY_SEARCHED]:
            if stack := frames.from_py_spy(member.pid):
                return stack
    return []
