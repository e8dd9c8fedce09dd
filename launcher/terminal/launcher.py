"""The launcher's side: passes the keyboard and the size of the user's terminal on to the nodes.

The keyboard is rank 0's, except while a rank's debugger has its turn.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from dlaunch.launcher import formatting
from dlaunch.launcher.output.console import STDERR, STDOUT, Console
from dlaunch.launcher.output.stream import RankStream
from dlaunch.launcher.output.terminal_output import TerminalOutput
from dlaunch.launcher.tasks import Inbox
from dlaunch.launcher.terminal.keyboard import Keyboard
from dlaunch.launcher.terminal.messages import (
    ENCODING,
    FromNode,
    Modes,
    PromptNews,
    PromptOrder,
    Size,
    TerminalInfo,
    TerminalLink,
    ToNode,
)
from dlaunch.launcher.terminal.rank_input import note_typing
from dlaunch.launcher.terminal.turns import PROMPT_MODES, PromptTurns


class Node(Protocol):
    @property
    def streams(self) -> Sequence[RankStream]:
        """Those by which its output reaches this process."""

    def tell(self, message: ToNode) -> None: ...

    def order(self, order: PromptOrder) -> None: ...


@dataclass(eq=False)
class _OwnNode:
    inbox: Inbox[ToNode]
    streams: Sequence[RankStream] = ()

    def tell(self, message: ToNode) -> None:
        self.inbox.post(message)

    def order(self, order: PromptOrder) -> None:
        self.tell(ToNode("prompt", prompt=order))


class Terminal:
    """It does nothing unless stdin, stdout or stderr is a terminal."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._streams = tuple(filter(os.isatty, (STDOUT, STDERR, 0)))
        self._nodes: list[Node] = []
        self._listener: Node | None = None  # the node of rank 0, while that takes what is typed
        self._modes: Modes = ()
        self.is_taking_secret = False  # for rank 0, until Enter
        self._keyboard: Keyboard | None = None
        self._output: TerminalOutput | None = None
        self._turns = PromptTurns(self)
        self._prompting: Sequence[RankStream] = ()  # the streams of the node whose turn it is
        self._size = self._measure()
        console.columns = self._size[1]
        if self._streams:
            with contextlib.suppress(OSError):
                fd = 0 if 0 in self._streams else os.open("/dev/tty", os.O_RDWR)
                self._keyboard = Keyboard(fd, self._on_typed, self._on_continued)
                self._keyboard.update()
            asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, self._resize)
            asyncio.get_running_loop().add_signal_handler(signal.SIGCONT, self._on_continued)

    @property
    def info(self) -> TerminalInfo:
        return TerminalInfo(self._streams, self._keyboard is not None, self._size)

    def link(self) -> TerminalLink:
        """For the node in this process."""
        self._nodes.append(node := _OwnNode(Inbox()))
        return TerminalLink(self.info, lambda message: self.hear(node, message), node.inbox)

    def add(self, node: Node) -> None:
        self._nodes.append(node)
        node.tell(ToNode("resize", size=self._size))

    def remove(self, node: Node) -> None:
        if node in self._nodes:
            self.hear(node, FromNode("ignore"))
            self._turns.forget(node)
            self._nodes.remove(node)

    def close(self) -> None:
        if self._keyboard:
            self._keyboard.close()
        for node in self._nodes:
            self._turns.forget(node)
        if self._output:
            self._output.finish()

    def hear(self, node: Node, message: FromNode) -> None:
        for stream in node.streams if message.kind == "stdin" else ():
            stream.expect_prompts()
        if not (keyboard := self._keyboard):
            return
        if message.kind == "listen":
            self._listener, self._modes = node, message.modes
            self._expect_secret("ECHO" in message.modes and "ICANON" not in message.modes)
            if keyboard.has_hung_up:
                node.tell(ToNode("hang-up"))
        elif message.kind == "ignore" and node is self._listener:
            self._listener = None
            self._expect_secret(False)
        elif message.kind == "output":
            self.write(message.text.encode(ENCODING))
        elif message.kind == "suspend":
            keyboard.restore()
        elif message.prompt:
            self._turns.hear(node, message.prompt)
        self._set_modes()

    def _expect_secret(self, is_expected: bool) -> None:
        """Half a secret would be shown by whoever reads next: the shell, a debugger or another attempt."""
        was_expected, self.is_taking_secret = self.is_taking_secret, is_expected
        if was_expected and not is_expected and self._keyboard and not self._turns.node:
            self._keyboard.discard_input()
            self._turns.advance()

    def _set_modes(self) -> None:
        if self._keyboard:
            self._keyboard.use(PROMPT_MODES if self._turns.node else self._modes if self._listener else None)

    def write(self, data: bytes) -> None:
        """To the terminal, wherever stdout and stderr go."""
        assert self._keyboard, "the nodes know whether there is one"
        if self._output is None:
            stream = next(filter(self._console.is_terminal, (STDOUT, STDERR)), None)
            stream = stream or self._console.add_terminal(_for_writing(self._keyboard.fd))
            self._output = TerminalOutput(self._console, stream, b"", has_stdin=True)
            self._console.never_held.add(self._output)
        self._output.feed(data)
        self._output.show_unfinished()

    def _on_typed(self, data: bytes | None) -> None:
        if data is None:
            self._turns.advance()
        if self._turns.node and data is not None:
            self._turns.type(data)
        elif (node := self._listener) and data is None:
            node.tell(ToNode("hang-up"))
        elif node and data is not None:
            outputs = [self._output, *(stream.terminal for stream in node.streams)]
            note_typing(self._console, outputs, data, self._modes)
            node.tell(ToNode("typed", data.decode(ENCODING)))
            self.is_taking_secret = False
            self._turns.advance()

    def _on_continued(self) -> None:
        self._resize()
        if self._keyboard:
            self._keyboard.update()
        self._turns.advance()

    def _resize(self) -> None:
        if (size := self._measure()) != self._size:
            self._size, self._console.columns = size, size[1]
            for node in self._nodes:
                node.tell(ToNode("resize", size=size))
            self._turns.resize()

    def _measure(self) -> Size:
        for fd in self._streams:
            with contextlib.suppress(OSError):
                columns, rows = os.get_terminal_size(fd)
                return rows, columns
        return 0, 0

    # For the turns

    @property
    def size(self) -> Size:
        return self._size

    @property
    def is_present(self) -> bool:
        return bool(self._keyboard and self._keyboard.is_foreground and not self._keyboard.has_hung_up)

    def say(self, text: str) -> None:
        """A prompt that stderr does not show still says whose it is."""
        if not self._console.is_terminal(STDERR) and self.is_present:
            self.write("".join(f"{line}\n" for line in formatting.own_lines(text)).encode(errors="replace"))
        self._console.say(text)

    def turn_changed(self, news: PromptNews | None) -> None:
        """A node holds back its own other ranks' output, and we that of the other nodes."""
        if self._output and news:
            self._output.finish()
            self._output.expect_prompts()
        self._console.release(but=self._prompting)
        self._prompting = next((node.streams for node in self._nodes if node is self._turns.node), ())
        if self._prompting:
            self._console.hold(but=self._prompting)
        self._set_modes()

    def interrupted(self, *, again: bool) -> None:
        if again:
            os.kill(os.getpid(), signal.SIGINT)
        else:
            self.say("press Ctrl-C again to stop the job")


def _for_writing(fd: int) -> int:
    """Stdin may be open for reading only."""
    try:
        return os.open(os.ttyname(fd), os.O_WRONLY | os.O_NOCTTY)
    except OSError:  # after su, the device is another user's
        return os.dup(fd)
