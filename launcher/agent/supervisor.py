"""An attempt's ranks on this node: what is known of each, and what each is due. No I/O and no clock.

    pending ──► starting ──► running ──► ended

Invariants:
- No rank is started after a halt, and none is signalled twice.
- A rank fails at most once. The death of one that was told to stop is no failure.
- After a failure, a rank that is on its way out is spared the signal, which would end its save, until no
  rank of the job is at work.
"""

from __future__ import annotations

import dataclasses
import math
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from dlaunch.launcher.agent.grace import Activity
from dlaunch.launcher.failure import classify, root_cause
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rendezvous.messages import Halt

# Requests to start a rank that are in flight at once: few enough that neither side's socket fills.
SPAWN_WINDOW = 32
# A rank that is spared has this long, at work or not.
OWN_EXIT = 1.5


@dataclass(frozen=True)
class RankStarted:
    rank: int
    log: str = ""


@dataclass(frozen=True)
class RankReported:
    """Its own word, before it exits: it has failed or, without a failure, succeeded."""

    rank: int
    failure: Failure | None
    script_ended: bool = True
    saving: bool = False  # a thread of it still writes a checkpoint with the other ranks


@dataclass(frozen=True)
class ExitHandlersRan:
    """And its threads have ended. Only the interpreter's teardown is left."""

    rank: int
    in_mpi_finalize: bool = False  # which mpi4py calls once that is over too


@dataclass(frozen=True)
class RankExited:
    """Or it could not be started."""

    rank: int
    failure: Failure | None


@dataclass(frozen=True)
class RankVanished:
    """Its process has ended, but its parent has not said how."""

    rank: int


@dataclass(frozen=True)
class RankSuspected:
    rank: int
    failure: Failure


@dataclass(frozen=True)
class ParentDied:
    """The process that forked the ranks, which die with it."""

    failure: Failure


@dataclass(frozen=True)
class StopPrepared:
    halt: Halt
    needs_signal: bool = True  # unless a scheduler has sent it to every process


SupervisorInput = (
    RankStarted
    | RankReported
    | ExitHandlersRan
    | RankExited
    | RankVanished
    | RankSuspected
    | ParentDied
    | StopPrepared
)


@dataclass(frozen=True)
class SpawnRank:
    rank: int


@dataclass(frozen=True)
class PrepareStop:
    """Learn what must be known before any rank is signalled, and answer with `StopPrepared`."""

    halt: Halt


@dataclass(frozen=True)
class SignalRank:
    rank: int
    signal: int  # 0 only continues it, should it be stopped
    to_group: bool


# A failure is for the rendezvous.
SupervisorAction = SpawnRank | PrepareStop | SignalRank | Failure


@dataclass
class RankState:
    number: int
    phase: Literal["pending", "starting", "running", "ended"] = "pending"
    log: str = ""
    has_failed: bool = False
    is_cause: bool = False  # as far as can be told here
    is_suspected: bool = False
    script_ended: bool = False
    has_no_work: bool = False
    has_vanished: bool = False
    stop: StopPrepared | None = None
    stop_at: float = math.inf
    spared_until: float = math.inf  # at least
    told_to_stop: bool = False
    group_signalled: bool = False


class Supervisor:
    def __init__(self, ranks: range, host: str, *, is_python: bool) -> None:
        self._host, self._is_python = host, is_python
        self._ranks = {number: RankState(number) for number in ranks}
        self._to_start: list[RankState] = []
        self._one_has_left = False
        self._actions: list[SupervisorAction] = []
        self.halt: Halt | None = None

    @property
    def living(self) -> list[int]:
        """The ranks that run, or may yet."""
        started = [rank for rank in self._ranks.values() if rank.phase in ("starting", "running")]
        return [rank.number for rank in (*started, *self._to_start)]

    @property
    def awaited(self) -> list[int]:
        """The ranks whose start or end their parent has yet to report."""
        return [rank.number for rank in self._ranks.values() if rank.phase == "starting" or rank.has_vanished]

    @property
    def signalled_groups(self) -> list[int]:
        return [rank.number for rank in self._ranks.values() if rank.group_signalled]

    def start(self) -> None:
        if self.halt is None:
            self._to_start = list(self._ranks.values())

    def stop(self, halt: Halt) -> None:
        self.halt, self._to_start = halt, []
        self._actions.append(PrepareStop(halt))

    def expect_deaths(self) -> None:
        """The ranks are being killed."""
        self._to_start = []
        for rank in self._ranks.values():
            rank.told_to_stop = True

    def spare_only_the_saving(self, found: Iterable[Activity]) -> None:
        """A script that just runs on would not end by itself."""
        for activity in found:
            rank = self._ranks[activity.rank]
            if not (rank.script_ended or activity.saving or (rank.is_suspected and activity.handling)):
                rank.stop_at = min(rank.stop_at, rank.spared_until)

    def spare_none(self) -> None:
        for rank in self._ranks.values():
            rank.stop_at = min(rank.stop_at, rank.spared_until)

    def handle(self, event: SupervisorInput, now: float) -> None:
        if isinstance(event, ParentDied):
            if self.living:
                self._actions.append(event.failure)
                self.expect_deaths()
        elif isinstance(event, StopPrepared):
            for rank in self._ranks.values():
                is_leaving = rank.script_ended or rank.is_suspected or event.halt.saving
                if event.halt.after_failure and is_leaving and not rank.has_no_work:
                    rank.stop = rank.stop or event
                    rank.spared_until = min(rank.spared_until, now + OWN_EXIT)
                elif now < rank.stop_at:
                    rank.stop, rank.stop_at = event, now
        elif (found := self._ranks.get(event.rank)) and found.phase in ("starting", "running"):
            self._hear(found, event)

    def step(self, now: float) -> list[SupervisorAction]:
        """What to do now, given the events since the last step."""
        for _ in range(min(len(self._to_start), SPAWN_WINDOW - len(self.awaited))):
            rank = self._to_start.pop(0)
            rank.phase = "starting"
            self._actions.append(SpawnRank(rank.number))
        for rank in self._unsignalled():
            if rank.stop and now >= rank.stop_at:
                self._signal(rank, rank.stop)
        actions, self._actions = self._actions, []
        return actions

    def deadline(self) -> float:
        return min((rank.stop_at for rank in self._unsignalled()), default=math.inf)

    def _hear(self, rank: RankState, event: SupervisorInput) -> None:
        match event:
            case RankStarted(_, log):
                rank.phase, rank.log = "running", log
            case RankVanished():
                rank.has_vanished = True
            case RankSuspected(_, failure) if not rank.has_failed:
                rank.is_suspected |= failure.blame == "suspect"
                self._actions.append(failure)
            case RankReported(_, failure, script_ended):
                rank.script_ended |= script_ended
                self._conclude(rank, failure)
            # The teardown of torch is a third of a restart. The cause keeps its own, which flushes its files.
            case ExitHandlersRan(_, in_mpi_finalize) if in_mpi_finalize or not rank.is_cause:
                rank.has_no_work = True
                rank.stop_at = -math.inf if rank.stop else math.inf
            case RankExited(_, failure):
                rank.phase, rank.has_vanished = "ended", False
                if not (failure and rank.told_to_stop):
                    self._conclude(rank, failure)

    def _conclude(self, rank: RankState, failure: Failure | None) -> None:
        if rank.has_failed:
            return
        if failure:
            rank.has_failed, rank.is_cause = True, failure.blame == "cause"
            self._actions.append(root_cause.after_stop(failure) if rank.told_to_stop else failure)
        elif not self._one_has_left and self.halt is None:
            self._one_has_left = True
            left = dataclasses.replace(classify.left_early(), host=self._host, rank=rank.number, log=rank.log)
            self._actions.append(left)

    def _unsignalled(self) -> list[RankState]:
        return [rank for rank in self._ranks.values() if rank.phase == "running" and not rank.told_to_stop]

    def _signal(self, rank: RankState, stop: StopPrepared) -> None:
        # A Python rank that saves on TERM needs its data loaders alive; a shell would not pass TERM on.
        to_group = stop.halt.signal == signal.SIGINT or not self._is_python
        rank.told_to_stop, rank.group_signalled = True, to_group or not stop.needs_signal
        self._actions.append(SignalRank(rank.number, stop.halt.signal if stop.needs_signal else 0, to_group))
