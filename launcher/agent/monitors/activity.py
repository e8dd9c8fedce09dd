"""Tells ranks that are at work, after they were told to stop, from those that only wait.

Killing a rank in the middle of a save loses work, and waiting for one only costs time. So it takes
evidence to call a rank idle, and the same evidence twice running.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections import defaultdict
from dataclasses import field
from typing import TYPE_CHECKING

from dlaunch.launcher.agent.supervision.grace import Activity
from dlaunch.launcher.child import system
from dlaunch.launcher.child.probe import threads
from dlaunch.launcher.failure import frames
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.tasks import in_thread

if TYPE_CHECKING:
    from dlaunch.launcher.agent.attempt import Attempt
    from dlaunch.launcher.agent.ranks.rank import Rank
    from dlaunch.launcher.agent.ranks.rank_monitor import RankMonitor

_ANSWER_PATIENCE = 0.05
_PROCESSES_SEARCHED = 4
# Between two examinations: more than a log's lines, and than answering the probe takes.
_BYTES_OF_WORK = 128 << 10
_CPU_OF_WORK = 0.03
_IN_COLLECTIVE = "blocked in a collective"
_HUNG = "hung on the way out"
_IGNORING = "ignoring the signal"


@dataclass
class _Session:
    """A rank's processes."""

    pids: list[int] = field(default_factory=list)  # the oldest first
    written: int = 0
    cpu: float = 0.0


@dataclass(frozen=True)
class _Finding:
    idle: str
    progress: tuple[int, int]
    session: _Session


class RankExaminer:
    """To be made before the ranks are signalled: a handler may well begin by ignoring a second signal."""

    def __init__(self, attempt: Attempt, signum: int) -> None:
        self._attempt = attempt
        running = [rank for rank in attempt.ranks.values() if rank.is_running]
        self._ignoring = {rank.number for rank in running if system.ignores(rank.pid, signum)}
        # Such a rank is signalled with its process group, which may hold the real worker.
        self._programs = {rank.number for rank in running if not rank.monitor}
        self._last: dict[int, _Finding] = {}
        self.leftovers_were_signalled = False

    async def examine(self) -> list[Activity]:
        ranks = {rank.pid: rank for rank in self._attempt.ranks.values() if rank.pid}
        sessions = await in_thread(lambda: _sessions(set(ranks)))
        found = await asyncio.gather(*(self._examine(ranks[pid], each) for pid, each in sessions.items()))
        return [activity for activity in found if activity]

    async def _examine(self, rank: Rank, session: _Session) -> Activity | None:
        monitor = rank.monitor if rank.is_running else None
        workers = [pid for pid in session.pids if self._is_worker(rank, pid)]
        if not (workers or rank.is_running):
            return None
        if monitor and await monitor.sample(_ANSWER_PATIENCE) and monitor.threads:
            idle = _idleness_by_probe(monitor)
        elif call := self._attempt.mpi_call(rank.number):
            idle = f"blocked in {call}"
        else:
            has_finished = bool(monitor and monitor.finished)
            idle = await in_thread(lambda: _idleness_from_outside(workers, has_finished))
        if not (idle or (monitor and monitor.finished)) and rank.number in self._ignoring:
            idle = "" if any(system.handles(pid, signal.SIGTERM) for pid in workers) else _IGNORING
        finding = _Finding(idle, (monitor.count, monitor.advances) if monitor else (0, 0), session)
        before, self._last[rank.number] = self._last.get(rank.number), finding
        return Activity(
            rank.number,
            idle if before and not _has_worked(before, finding) else "",
            saving=bool(monitor and monitor.threads.get("saving", True)),
            handling=bool(monitor and (monitor.handling or monitor.silent_for)),
            has_exited=not rank.is_running,
        )

    def _is_worker(self, rank: Rank, pid: int) -> bool:
        """Has it been signalled, and may be acting on that?"""
        if rank.is_running:
            return pid == rank.pid or not rank.monitor
        if rank.number in self._programs and rank.number not in self._ignoring:
            with contextlib.suppress(OSError):
                if os.getpgid(pid) == rank.pid:
                    return True
        return self.leftovers_were_signalled and system.handles(pid, signal.SIGTERM)


def _has_worked(before: _Finding, now: _Finding) -> bool:
    if not before.idle or now.session.written - before.session.written > _BYTES_OF_WORK:
        return True
    if now.idle == _HUNG:  # CPU time tells nothing of the others: a collective may wait by spinning
        return now.session.cpu - before.session.cpu > _CPU_OF_WORK
    return now.idle != _IGNORING and now.progress != before.progress


def _idleness_by_probe(monitor: RankMonitor) -> str:
    main, awaited, daemons = (monitor.threads[key] for key in ("main", "non_daemons", "daemons"))
    if "working" in awaited:
        return ""
    if monitor.collective:
        return f"blocked in {monitor.collective}"
    if main == "collective" and monitor.finished:  # in an exit handler
        return _IN_COLLECTIVE
    if frames.at_debugger(monitor.stack):
        return "at a debugger's prompt"
    if main in ("idle", "over") and "working" not in daemons:  # it may be waiting for any of them
        return _IN_COLLECTIVE if "collective" in (*awaited, *daemons) else _HUNG if main == "over" else ""
    return ""


def _idleness_from_outside(pids: list[int], has_finished: bool) -> str:
    """Of a program, of Python behind a shell script, or of Python that cannot answer."""
    from dlaunch.launcher.agent.ranks import native_calls

    runs_python = False
    for pid in pids[:_PROCESSES_SEARCHED]:
        if native_calls.spins_in_collective(pid):
            return _IN_COLLECTIVE
        if stack := frames.from_py_spy(pid):
            runs_python = True
            if threads.activity(stack[-1].file) == "collective":
                return _IN_COLLECTIVE
    return _HUNG if has_finished and not runs_python else ""


def session_of(leader: int) -> list[int]:
    """The processes that are left of a rank."""
    return _sessions({leader})[leader].pids


def _sessions(leaders: set[int]) -> dict[int, _Session]:
    import psutil

    sessions: dict[int, _Session] = defaultdict(_Session)
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            # A rank with a controlling terminal is in its parent's session: see child/parent.py.
            leader = os.getsid(pid) if os.getsid(pid) in leaders else os.getpgid(pid)
            if leader in leaders and not system.has_ended(pid):
                session, process = sessions[leader], psutil.Process(pid)
                session.pids.append(pid)
                session.cpu += sum(process.cpu_times()[:2])
                if counters := getattr(process, "io_counters", None):  # macOS has none
                    session.written += counters().write_chars
    return sessions
