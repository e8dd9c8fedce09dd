"""What the supervisor hears of ranks, and what it asks for."""

from __future__ import annotations

from dlaunch.launcher.events import Event
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.messages import Halt
from dlaunch.launcher.rendezvous.roles import RoleStatus


@dataclass(frozen=True)
class RankGroup:
    """One world's ranks on this node. They start with the others, or at once if those have."""

    numbers: range
    programs: frozenset[int] = frozenset()  # those that are not Python scripts
    role: str = ""
    offset: int = 0
    # For roles/supervisor.py, as are the next four events:
    is_service: bool = False
    is_awaited: bool = False  # until they listen
    waits_for_ports: bool = False
    restarts_alone: bool = False
    needs_no_grace: bool = False  # once the job is complete


@dataclass(frozen=True)
class RankListening:
    rank: int


@dataclass(frozen=True)
class RankBound:
    """It is part of something that it could not join again by itself."""

    rank: int


@dataclass(frozen=True)
class ClearRank:
    """Before it starts again. Answer with `RankCleared`."""

    rank: int
    restarts: int  # that the job has spent, with this one


@dataclass(frozen=True)
class RankCleared:
    rank: int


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
class RankPrompted:
    """A halt is to wait for its debugger's prompt, or no longer."""

    rank: int
    holds_halt: bool


@dataclass(frozen=True)
class ParentDied:
    """The process that forked the ranks, which die with it."""

    failure: Failure


@dataclass(frozen=True)
class StopPrepared:
    halt: Halt
    needs_signal: bool = True  # unless a scheduler has sent it to every process


SupervisorInput = (
    RankGroup
    | RankStarted
    | RankReported
    | ExitHandlersRan
    | RankExited
    | RankVanished
    | RankSuspected
    | RankPrompted
    | ParentDied
    | StopPrepared
    | RankListening
    | RankBound
    | RankCleared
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


# A failure and a status are for the rendezvous.
SupervisorAction = SpawnRank | PrepareStop | SignalRank | ClearRank | Failure | RoleStatus | Event
