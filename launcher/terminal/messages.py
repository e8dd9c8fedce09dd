"""What the launcher's terminal and a node tell each other. Bytes travel as Latin-1 text."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field
from typing import Literal

from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.tasks import Inbox

ENCODING = "latin-1"

# The flags of termios that are turned off, by name, since their numbers differ between systems.
# "INTR" stands for the key.
Modes = tuple[str, ...]
Size = tuple[int, int]  # rows and columns


@dataclass(frozen=True)
class TerminalInfo:
    streams: tuple[int, ...] = ()  # the launcher's descriptors, of 0, 1 and 2, that are terminals
    has_keyboard: bool = False  # its stdin, or else /dev/tty
    size: Size = (0, 0)


NewsKind = Literal[
    "waiting",  # a rank is at a prompt that nobody has
    "output",
    "reading",  # it is ready for a line
    "left",  # the prompt is no more
    "running",  # the same, but it is in a long step, and will stop again
    "taken",  # by another user
]
OrderKind = Literal["list", "attach", "detach", "typed", "interrupt", "resize"]


@dataclass(frozen=True)
class PromptNews:
    """From a node to a user of its ranks' debuggers."""

    kind: NewsKind
    prompt: int = 0
    text: str = field(default="", repr=False)
    advice: str = field(default="", repr=False)  # on how to attach, for a user who cannot now


@dataclass(frozen=True)
class PromptOrder:
    kind: OrderKind
    prompt: int = 0
    text: str = field(default="", repr=False)  # what was typed; or the rank or role to list
    size: Size = (0, 0)


@dataclass(frozen=True)
class FromNode:
    kind: Literal[
        "stdin",  # rank 0 has started here
        "listen",  # it takes what is typed, in these modes
        "ignore",  # no more
        "output",  # it has written to /dev/tty
        "suspend",  # the process is about to stop
        "prompt",
    ]
    text: str = field(default="", repr=False)
    modes: Modes = ()
    prompt: PromptNews | None = None


@dataclass(frozen=True)
class ToNode:
    kind: Literal[
        "typed",  # for rank 0; without text, Ctrl-D
        "hang-up",  # nothing more will be
        "resize",
        "prompt",
    ]
    text: str = field(default="", repr=False)
    size: Size = (0, 0)
    prompt: PromptOrder | None = None


@dataclass(frozen=True)
class TerminalLink:
    """A node's end."""

    info: TerminalInfo = field(default_factory=TerminalInfo)
    send: Callable[[FromNode], None] = lambda _: None
    inbox: Inbox[ToNode] = field(default_factory=Inbox)
