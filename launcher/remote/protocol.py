"""What the first launcher and the nodes that it starts tell each other.

To a node go lines on its stdin: a Request, then Commands, with empty lines as signs of life. Its Events
come back as lines among its output, behind a random mark that neither a banner nor a rank would print.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from dlaunch.launcher import codec
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.failure.outcome import Outcome

VERSION = 1
Topic = Literal["hello", "ready", "check", "start", "wait", "restart", "note", "end"]


@dataclass(frozen=True)
class Request:
    version: int
    mark: str
    launch: LaunchRequest
    folder: str
    env: dict[str, str]
    over_ssh: bool
    loopback_only: bool  # every node is on the launcher's machine
    stdin: int  # an inherited descriptor for rank 0, or -1


@dataclass(frozen=True)
class Go:
    node_rank: int | None  # None: a spare
    expected_hosts: list[str]
    serves: bool
    store_name: str  # preferred where it resolves to another machine
    store_address: str
    store_port: int
    started_nodes: int  # with the spares


@dataclass(frozen=True)
class Command:
    go: Go | None = None
    signal: int = 0


@dataclass(frozen=True)
class Event:
    topic: Topic
    text: str = ""
    key: str = ""  # equal when nodes say the same thing
    port: int = 0  # where this node could serve the store
    ssh_addresses: list[str] = field(default_factory=list)  # the launcher's and this node's
    outcome: Outcome | None = None

    def line(self, mark: str) -> bytes:
        return mark.encode() + codec.dumps(self)
