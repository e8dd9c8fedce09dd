"""An attempt's ranks on this node: what is known of each, and what each is due. No I/O and no clock.

    pending ──► starting ──► running ──► ended

Invariants:
- No rank is started after a halt, and none is signalled twice.
- A rank fails at most once. The death of one that was told to stop is no failure.
- After a failure, a rank that is on its way out is spared the signal, which would end its save, until no
  rank of the job is at work. One at a prompt that holds the halt is spared until it has left that.
"""

from __future__ import annotations

import dataclasses
import math
import signal
from collections.abc import Iterable
from typing import Literal

from dlaunch.launcher.agent.supervision.grace import Activity
from dlaunch.launcher.agent.supervision.supervisor_messages import (
    ExitHandlersRan,
    ParentDied,
    PrepareStop,
    RankExited,
    RankGroup,
    RankPrompted,
    RankReported,
    RankStarted,
    RankSuspected,
    RankVanished,
    SignalRank,
    SpawnRank,
    StopPrepared,
    SupervisorAction,
    SupervisorInput,
)
from dlaunch.launcher.failure import classify, root_cause
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rank_names import RankNames, is_spawned, origin
from dlaunch.launcher.rendezvous.messages import Halt
from dlaunch.launcher.rendezvous.roles import RoleOrder

# Requests to start a rank that are in flight at once: few enough that neither side's socket fills.
SPAWN_WINDOW = 32
# A rank that is spared has this long, at work or not.
OWN_EXIT = 1.5


@dataclass
class RankState:
    number: int
    group: RankGroup
    phase: Literal["pending", "starting", "running", "ended"] = "pending"
    log: str = ""
    has_failed: bool = False
    is_cause: bool = False  # as far as can be told here
    is_suspected: bool = False
    script_ended: bool = False
    has_no_work: bool = False
    has_vanished: bool = False
    holds_halt: bool = False
    stop: StopPrepared | None = None
    stop_at: float = math.inf
    spared_until: float = math.inf  # at least
    told_to_stop: bool = False
    group_signalled: bool = False


class Supervisor:
    def __init__(self, host: str) -> None:
        self._host = host
        self._ranks: dict[int, RankState] = {}
        self._to_start: list[RankState] = []
        self._may_start = False
        self._left: set[RankGroup] = set()  # by a rank that ended well
        self._actions: list[SupervisorAction] = []
        self.halt: Halt | None = None

    @property
    def names(self) -> RankNames:
        return RankNames.of(rank.group for rank in self._ranks.values())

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
    def is_held_by_prompt(self) -> bool:
        return any(rank.holds_halt and rank.phase != "ended" for rank in self._ranks.values())

    @property
    def signalled_groups(self) -> list[int]:
        return [rank.number for rank in self._ranks.values() if rank.group_signalled]

    def start(self) -> None:
        if self.halt is None:
            self._may_start, self._to_start = True, list(self._ranks.values())

    def stop(self, halt: Halt) -> None:
        self.halt, self._may_start, self._to_start = halt, False, []
        self._actions.append(PrepareStop(halt))

    def expect_deaths(self) -> None:
        """The ranks are being killed."""
        self._may_start, self._to_start = False, []
        for rank in self._ranks.values():
            rank.told_to_stop = True

    def spare_only_the_saving(self, found: Iterable[Activity]) -> None:
        """A script that just runs on would not end by itself."""
        for activity in found:
            rank = self._ranks.get(activity.rank)
            if rank and not (
                rank.script_ended or activity.saving or (rank.is_suspected and activity.handling)
            ):
                rank.stop_at = min(rank.stop_at, rank.spared_until)

    def spare_none(self) -> None:
        for rank in self._ranks.values():
            rank.stop_at = min(rank.stop_at, rank.spared_until)

    def handle(self, event: SupervisorInput, now: float) -> None:
        if isinstance(event, RankGroup):
            added = {number: RankState(number, event) for number in event.numbers}
            # A job may spawn without end, so those that have ended are forgotten.
            kept = (
                rank for rank in self._ranks.values() if rank.phase != "ended" or not is_spawned(rank.group)
            )
            self._ranks = {rank.number: rank for rank in kept} | added
            self._to_start += added.values() if self._may_start else ()
        elif isinstance(event, ParentDied):
            if self.living:
                self._actions.append(event.failure)
                self.expect_deaths()
        elif isinstance(event, StopPrepared):
            # On its way out a rank shuts its pool down, and would wait for ever for workers that have died.
            left = {rank.group.role for rank in self._ranks.values() if rank.script_ended}
            for rank in self._ranks.values():
                is_leaving = rank.script_ended or rank.is_suspected or event.halt.saving
                is_leaving |= is_spawned(rank.group) and origin(rank.group) in left
                if event.halt.after_failure and is_leaving and not rank.has_no_work:
                    rank.stop = rank.stop or event
                    rank.spared_until = min(rank.spared_until, now + OWN_EXIT)
                elif now < rank.stop_at:
                    rank.stop, rank.stop_at = event, now
        elif isinstance(event, RankPrompted):
            if prompted := self._ranks.get(event.rank):
                prompted.holds_halt = event.holds_halt
                if prompted.stop:  # its time to end by itself begins now
                    prompted.spared_until = now + OWN_EXIT
                    prompted.stop_at = max(prompted.stop_at, prompted.spared_until)
        elif (found := self._ranks.get(event.rank)) and found.phase in ("starting", "running"):
            self._hear(found, event)

    def step(self, now: float) -> list[SupervisorAction]:
        """What to do now, given the events since the last step."""
        ready = [rank for rank in self._to_start if not self._is_held(rank)]
        for rank in ready[: max(0, SPAWN_WINDOW - len(self.awaited))]:
            self._to_start.remove(rank)
            rank.phase = "starting"
            self._actions.append(SpawnRank(rank.number))
        for rank in self._unsignalled():
            if rank.stop and now >= rank.stop_at:
                self._signal(rank, rank.stop)
        actions, self._actions = self._actions, []
        return actions

    def deadline(self) -> float:
        return min((rank.stop_at for rank in self._unsignalled()), default=math.inf)

    def obey(self, order: RoleOrder) -> None:
        """A job without roles gets none."""

    def _is_held(self, rank: RankState) -> bool:
        return False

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
            rank.has_failed, rank.is_cause = True, failure.blame in ("cause", "disconnected")
            self._actions.append(root_cause.after_stop(failure) if rank.told_to_stop else failure)
        elif (group := rank.group) not in self._left and self.halt is None and not is_spawned(group):
            self._left.add(group)
            left = dataclasses.replace(classify.left_early(), host=self._host, rank=rank.number, log=rank.log)
            self._actions.append(dataclasses.replace(left, role=group.role, offset=group.offset))

    def _unsignalled(self) -> list[RankState]:
        running = (rank for rank in self._ranks.values() if rank.phase == "running")
        return [rank for rank in running if not (rank.told_to_stop or rank.holds_halt)]

    def _signal(self, rank: RankState, stop: StopPrepared) -> None:
        # A Python rank that saves on TERM needs its data loaders alive; a shell would not pass TERM on.
        to_group = (
            stop.halt.signal == signal.SIGINT or stop.halt.completes or rank.number in rank.group.programs
        )
        rank.told_to_stop, rank.group_signalled = True, to_group or not stop.needs_signal
        self._actions.append(SignalRank(rank.number, stop.halt.signal if stop.needs_signal else 0, to_group))
