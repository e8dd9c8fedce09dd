"""What the ssh launcher and the nodes that it starts tell each other.

To a node go lines on its stdin: a NodeRequest, then Commands, with empty lines as heartbeats. Its messages
come back as lines among its output, behind a random mark that neither a banner nor a rank would print.
"""

from __future__ import annotations

import os
import typing
from collections.abc import Iterator

from dlaunch.launcher import codec
from dlaunch.launcher.agent.interface import Signalled
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.events import Event
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.remote.sync_protocol import SnapshotTaken, SyncMessage, SyncPlan
from dlaunch.launcher.rendezvous.member_messages import NodeGone
from dlaunch.launcher.terminal.messages import FromNode, TerminalInfo, ToNode
from dlaunch.store import net
from dlaunch.store.address import join_host_port

VERSION = 4
OTHER_VERSION = "this host has another version of dlaunch"


@dataclass(frozen=True)
class NodeRequest:
    version: int
    mark: str
    launch: LaunchRequest
    node_id: str
    launch_id: str
    folder: str
    env: dict[str, str]
    over_ssh: bool
    loopback_only: bool  # every node is on the launcher's machine
    stdin: int  # an inherited descriptor for rank 0, or -1
    sends_stdin: bool  # in commands, once the node has started rank 0
    terminal: TerminalInfo
    sync: SyncPlan | None = None


@dataclass(frozen=True)
class StoreRoute:
    """Where one machine finds the store that the first host serves."""

    name: str  # preferred where it resolves to another machine
    address: str
    port: int

    def url(self) -> str:
        """The name may be an alias that only ssh knows, or mean a loopback address here."""
        found = net.resolve(self.name) if self.name else []
        usable = found and not any(map(net.is_loopback, found))
        return f"tcp://{join_host_port(self.name if usable else self.address, self.port)}"


@dataclass(frozen=True)
class JoinCommand:
    node_rank: int | None  # None: a spare
    expected_hosts: list[str]
    started_nodes: int  # with the spares
    store: StoreRoute


@dataclass(frozen=True)
class Command:
    """One without content asks for an `Alive`."""

    join: JoinCommand | None = None
    stop: Signalled | None = None
    signal: int = 0  # any other
    gone: NodeGone | None = None
    data: int | None = None  # so many bytes of a tar stream follow this line; 0 ends the stream
    taken: SnapshotTaken | None = None
    terminal: ToNode | None = None
    stdin: str | None = None  # see stdin.py


@dataclass(frozen=True)
class Alive:
    pass


@dataclass(frozen=True)
class StdinTaken:
    """There is room for another chunk."""


@dataclass(frozen=True)
class Ready:
    """The node has checked the request, and waits to be told to join."""

    port: int  # where it could serve the store
    ssh_addresses: list[str]  # the launcher's and its own


NodeNews = Ready | SyncMessage | StdinTaken | FromNode | Event
NodeMessage = Alive | NodeNews
_BY_NAME: dict[bytes, type[NodeMessage]] = {
    kind.__name__.encode(): kind for kind in typing.get_args(NodeMessage)
}


def new_mark() -> str:
    """Its first byte is one that text lacks, since output that ends like a mark's start is held back."""
    return f"\x1edlaunch-{os.urandom(12).hex()}"


def encode(message: NodeMessage, mark: str) -> bytes:
    return b"%s%s %s\n" % (mark.encode(), type(message).__name__.encode(), codec.dumps(message))


class Decoder:
    """Parts a node's messages from its other bytes. A message may stand in the middle of a rank's line."""

    def __init__(self, mark: str) -> None:
        self._mark = mark.encode()
        self._unread = b""

    def feed(self, data: bytes) -> Iterator[bytes | NodeMessage]:
        self._unread += data
        while True:
            output, mark, rest = self._unread.partition(self._mark)
            if not mark and self._mark.startswith(ending := output[max(0, output.rfind(self._mark[:1])) :]):
                output, rest = output.removesuffix(ending), ending  # it may be the start of a mark
            line, newline, after = rest.partition(b"\n")
            self._unread = after if newline else mark + rest
            if output:
                yield output
            if not newline:
                return
            if message := _decode(line):
                yield message

    def finish(self) -> bytes:
        """What was held back, unless it is a message that the node's death cut short."""
        rest, self._unread = self._unread, b""
        return b"" if rest.startswith(self._mark) else rest


def _decode(line: bytes) -> NodeMessage | None:
    name, _, body = line.partition(b" ")
    try:
        return codec.loads(_BY_NAME[name], body)
    except (KeyError, ValueError):
        return None
