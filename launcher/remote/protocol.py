"""What the ssh launcher and the nodes that it starts tell each other.

To a node go lines on its stdin: a NodeRequest, then Commands, with empty lines as heartbeats. Its messages
come back as lines among its output, behind a random mark that neither a banner nor a rank would print.
"""

from __future__ import annotations

import typing
from dataclasses import dataclass

from dlaunch.launcher import codec
from dlaunch.launcher.agent.interface import Signalled
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.events import Event
from dlaunch.launcher.rendezvous.member import NodeGone
from dlaunch.store import net
from dlaunch.store.address import join_host_port

VERSION = 2
_PIECE = 1 << 16  # a longer line might be split on its way
_MORE, _LAST = b"+", b"."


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


@dataclass(frozen=True)
class Alive:
    pass


@dataclass(frozen=True)
class Ready:
    """The node has checked the request, and waits to be told to join."""

    port: int  # where it could serve the store
    ssh_addresses: list[str]  # the launcher's and its own


NodeMessage = Alive | Ready | Event
_BY_NAME: dict[bytes, type[NodeMessage]] = {
    kind.__name__.encode(): kind for kind in typing.get_args(NodeMessage)
}


def encode(message: NodeMessage, mark: str) -> list[bytes]:
    """As lines, without their ends."""
    data = b"%s %s" % (type(message).__name__.encode(), codec.dumps(message))
    starts = range(0, len(data), _PIECE)
    return [mark.encode() + (_LAST if at == starts[-1] else _MORE) + data[at : at + _PIECE] for at in starts]


class Decoder:
    def __init__(self) -> None:
        self._held = b""

    def feed(self, after_mark: bytes) -> NodeMessage | None:
        """None until a message is whole, and for one that the node's death cut short."""
        self._held += after_mark[1:]
        if after_mark.startswith(_MORE):
            return None
        (name, _, body), self._held = self._held.partition(b" "), b""
        try:
            return codec.loads(_BY_NAME[name], body)
        except (KeyError, ValueError):
            return None
