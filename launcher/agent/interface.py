"""All that passes between the agent and the world. runtime.py is that world; the tests simulate another."""

from __future__ import annotations

from typing import Protocol

from dlaunch.launcher.agent.supervision.grace import ExamineRanks, RanksExamined
from dlaunch.launcher.agent.supervision.supervisor_messages import (
    ClearRank,
    PrepareStop,
    SignalRank,
    SpawnRank,
    SupervisorInput,
)
from dlaunch.launcher.events import Event
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.commit_messages import CommitOrder
from dlaunch.launcher.rendezvous.member_messages import Elect, MemberInput, Reconnect, RunPreflight, Send
from dlaunch.launcher.rendezvous.messages import Assignment


@dataclass(frozen=True)
class PrepareAttempt:
    assignment: Assignment


@dataclass(frozen=True)
class AttemptPrepared:
    pass


@dataclass(frozen=True)
class PreflightDone:
    failure: Failure | None


@dataclass(frozen=True)
class SignalLeftovers:
    """What the ranks left running. `Leftovers` answers, and `LeftoversEnded` follows once none is left."""

    signal: int  # 0 only lists them
    except_groups: list[int]  # by rank


@dataclass(frozen=True)
class Leftovers:
    commands: list[str]


@dataclass(frozen=True)
class LeftoversEnded:
    pass


@dataclass(frozen=True)
class Sweep:
    """Kill all of the job's processes here but the helpers, and free what the attempt held."""


@dataclass(frozen=True)
class Swept:
    survivors: list[int]  # pids


@dataclass(frozen=True)
class SettleCommits:
    """The ranks have ended. Report what they had committed, and then answer with `CommitsSettled`."""

    with_copy: bool  # this node is about to leave, so another must have its last commit


@dataclass(frozen=True)
class CommitsSettled:
    pass


@dataclass(frozen=True)
class WakeHelpers:
    """Continue the guardian and the fork server, should they be stopped."""


@dataclass(frozen=True)
class KillHelpers:
    """And all that they started. Every request is answered at once from then on."""


@dataclass(frozen=True)
class Signalled:
    """With INT, TERM, HUP or QUIT."""

    signal: int
    host: str
    whole_job: bool = False


@dataclass(frozen=True)
class StopRequested:
    reason: Failure


@dataclass(frozen=True)
class RestartRequested:
    pass


@dataclass(frozen=True)
class AttemptFault:
    """Something other than a rank's end fails the attempt, such as a stall."""

    failure: Failure


@dataclass(frozen=True)
class NodeFault:
    """The node cannot go on."""

    failure: Failure


Reply = AttemptPrepared | PreflightDone | Leftovers | LeftoversEnded | Swept | CommitsSettled
Input = (
    MemberInput
    | SupervisorInput
    | Reply
    | RanksExamined
    | Signalled
    | StopRequested
    | RestartRequested
    | AttemptFault
    | NodeFault
)
Action = (
    (Send | Elect | Reconnect | RunPreflight | PrepareAttempt | SpawnRank | PrepareStop | SignalRank)
    | (ExamineRanks | SignalLeftovers | Sweep | WakeHelpers | KillHelpers | CommitOrder | SettleCommits)
    | (ClearRank | Event)
)


class Runtime(Protocol):
    def now(self) -> float: ...

    async def receive(self, timeout: float) -> Input | None:
        """The next thing that happens, or None at the timeout."""

    def perform(self, action: Action) -> None:
        """It returns at once. Any answer comes by `receive`."""

    def renew_ports(self) -> list[int]:
        """No ranks run here now. Returns ports that are held for the next attempt."""
