"""What a member hears on its node, and what it asks for."""

from __future__ import annotations

from dlaunch.launcher.events import Event
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.commit_messages import CommitOrder, CommitStatus
from dlaunch.launcher.rendezvous.messages import (
    Assignment,
    Halt,
    LeaderRecord,
    Node,
    Order,
    Status,
    VersionMismatch,
)
from dlaunch.launcher.rendezvous.roles import RoleOrder


@dataclass(frozen=True)
class Connected:
    node: Node  # now with its addresses


@dataclass(frozen=True)
class StatusStored:
    pass


@dataclass(frozen=True)
class StoreTrouble:
    text: str


@dataclass(frozen=True)
class StoreFailed:
    failure: Failure


@dataclass(frozen=True)
class StoreReset:
    """Its server has stopped, or it has lost the job's keys."""

    failure: Failure


@dataclass(frozen=True)
class Paused:
    """This process has not run for so long."""

    seconds: float


@dataclass(frozen=True)
class NodeGone:
    """Whoever started the nodes has seen another one end, so there is no need to wait out its silence."""

    node_id: str
    failure: Failure
    served_store: bool = False
    may_return: bool = False  # another node is being started in its place; if that fails, this is said again


MemberInput = (
    Connected
    | LeaderRecord
    | StatusStored
    | StoreTrouble
    | StoreFailed
    | StoreReset
    | Order
    | VersionMismatch
    | Paused
    | NodeGone
    | CommitStatus
)


@dataclass(frozen=True)
class Send:
    leader: LeaderRecord
    status: Status


@dataclass(frozen=True)
class Elect:
    """Learn who leads, and take over if that is nobody, or still `silent`."""

    silent: LeaderRecord | None = None
    presume_lost: bool = False
    failure: Failure | None = None  # how it was lost, if more is known than its silence

    def lost_leader(self, successor: LeaderRecord) -> str | None:
        """The node that `successor` may count as lost without waiting for it again."""
        if self.silent and self.presume_lost and successor.epoch == self.silent.epoch + 1:
            return self.silent.leader
        return None


@dataclass(frozen=True)
class Reconnect:
    """To whichever store has the address now. Answer with `Connected`."""


@dataclass(frozen=True)
class Start:
    assignment: Assignment


@dataclass(frozen=True)
class RunPreflight:
    """In place of any that is under way. Answer with `preflight_done`."""

    round: list[int]


@dataclass(frozen=True)
class Finish:
    outcome: Outcome


MemberAction = (
    Send | Elect | Reconnect | Start | Halt | RunPreflight | CommitOrder | RoleOrder | Finish | Event
)
