"""What happens in a job, as one stream. The console, the record and the ssh relay subscribe to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field

from dlaunch.launcher.failure.outcome import Failure, Kind, Outcome
from dlaunch.launcher.failure.views import NodeView
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rank_names import RankNames


@dataclass(frozen=True)
class StoreLocated:
    url: str = field(repr=False)  # it may hold a password
    server_id: str = ""  # of the node that serves it, which each may call by another name


@dataclass(frozen=True)
class Waiting:
    """The node waits, until the next `Joined`."""

    text: str  # any lines after the first are advice
    is_spare: bool = field(default=False, compare=False)  # the job has begun without it

    @property
    def reason(self) -> str:
        return self.text.partition("\n")[0]


@dataclass(frozen=True)
class Joined:
    """The node is part of an attempt, and is about to start its ranks."""

    attempt: int
    notes: list[str]


@dataclass(frozen=True)
class AttemptStarted:
    job_id: str
    attempt: int
    world_size: int
    nnodes: int
    device: str
    threads: str  # of each rank
    preloaded: list[str]
    node_rank: int | None = None  # None where one stream speaks for all nodes
    ranks: list[int] = field(default_factory=list)
    roles: list[str] = field(default_factory=list)  # a few words on each
    names: RankNames = field(default_factory=RankNames)


@dataclass(frozen=True)
class RanksStarted:
    """All of one node's."""

    node_id: str


@dataclass(frozen=True)
class LogFile:
    """A rank's output goes there too. Records hold these, so a field is never renamed or removed."""

    path: str
    attempt: int
    label: str  # of the rank
    stream: int  # stdout, if the file has both
    prefix: str
    is_shared: bool = False  # other runs add to the same file


@dataclass(frozen=True)
class Output:
    """From a node of a detached job, for its launcher to keep."""

    node_id: str
    stream: int
    chunk: str = field(repr=False)  # see logs/chunks.py; in base64


@dataclass(frozen=True)
class AttemptFailed:
    """And another follows."""

    outcome: Outcome


@dataclass(frozen=True)
class RankRestarted:
    """It has failed, and starts again within the attempt."""

    text: str
    kind: Kind


@dataclass(frozen=True)
class Stalled:
    text: str


@dataclass(frozen=True)
class Slowed:
    """Why the job is slower than it could be."""

    text: str


@dataclass(frozen=True)
class Notice:
    text: str
    topic: str = ""  # of the nodes' notices on one topic, the first is enough


@dataclass(frozen=True)
class Message:
    """From the job's ranks, for the program that launched them."""

    text: str = field(repr=False)


@dataclass(frozen=True)
class Sampled:
    """The node's ranks and their last lines, every few seconds and at each change."""

    view: NodeView
    output: dict[str, list[str]] = field(repr=False)  # by rank


@dataclass(frozen=True)
class LoginsPending:
    """Repeated for as long as it holds."""

    text: str


@dataclass(frozen=True)
class NodesStarted:
    """The listed hosts are ready, and join."""

    hosts: list[str]  # by node rank


@dataclass(frozen=True)
class HostFailed:
    """A listed host that ran no ranks is out, and the others go on."""

    failure: Failure


@dataclass(frozen=True)
class JobEnded:
    job_id: str
    outcome: Outcome


Event = (StoreLocated | Waiting | Joined | AttemptStarted | AttemptFailed | Stalled | Slowed) | (
    Notice
    | RankRestarted
    | Message
    | Sampled
    | LoginsPending
    | NodesStarted
    | HostFailed
    | JobEnded
    | RanksStarted
    | LogFile
    | Output
)
# It is called on the event loop, and must not block.
Subscriber = Callable[[Event], None]


class EventStream:
    def __init__(self, *subscribers: Subscriber | None) -> None:
        self._subscribers = [subscriber for subscriber in subscribers if subscriber]

    def publish(self, event: Event) -> None:
        for subscriber in self._subscribers:
            subscriber(event)
