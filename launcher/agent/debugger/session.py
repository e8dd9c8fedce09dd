"""One process of a rank, from a prompt until it continues. A step keeps the user's turn if it is short."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable
from typing import Protocol

from dlaunch.launcher.agent.debugger.prompt import Prompt
from dlaunch.launcher.agent.ranks.rank import Rank
from dlaunch.launcher.child import channel
from dlaunch.launcher.child_channel import ChildMessage
from dlaunch.launcher.events import Notice
from dlaunch.launcher.rank_names import RankNames
from dlaunch.launcher.terminal.messages import ENCODING, NewsKind, PromptNews, PromptOrder, Size

# A longer step may be waiting for a rank whose turn is yet to come. After `quit` the job is about to end.
_TURN_KEPT = {"step": 1.0, "quit": 2.0}


class User(Protocol):
    """At the launcher's terminal, or in `dlaunch debug`."""

    @property
    def is_congested(self) -> bool: ...

    def send(self, news: PromptNews, /) -> None: ...


class Session:
    def __init__(
        self,
        number: int,
        rank: Rank,
        pid: int,
        on_change: Callable[[Session], None],
        publish: Callable[[Notice], None],
    ) -> None:
        self.number, self.rank, self.pid, self._on_change, self._publish = (
            number,
            rank,
            pid,
            on_change,
            publish,
        )
        self._loop = asyncio.get_running_loop()
        names = RankNames.of([rank.world])
        self.name, self.label = names.describe(rank.number), names.label(rank.number)
        self.user: User | None = None
        self.place = ""  # of the breakpoint; empty after an exception
        self.is_known = self.is_unasked = self.is_piped = self.has_ended = False
        self.ending: NewsKind = "left"
        self.unattended_since = self._loop.time()
        self._is_main = False
        self._prompt: Prompt | None = None
        self._size: Size = (0, 0)
        self._typed_ahead = b""
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_post_mortem(self) -> bool:
        return not self.place or bool(self.rank.monitor and self.rank.monitor.finished)

    def drain(self) -> None:
        if self._prompt:
            self._prompt.drain()

    def connect(self, sock: socket.socket) -> None:
        self._close_prompt()
        self._prompt = Prompt(sock, self._hear, self.show, lambda: bool(self.user and self.user.is_congested))

    def attach(self, user: User, size: Size) -> None:
        self.user, self._size, prompt = user, size, self._prompt
        if prompt and prompt.has_terminal:
            prompt.resize(size)
            self.show(prompt.recent)
            if prompt.is_reading:
                user.send(PromptNews("reading", self.number))
        else:
            self._give_terminal()

    def detach(self) -> None:
        self.user, self.unattended_since, self._typed_ahead = None, self._loop.time(), b""
        if self._prompt is None:
            self.end()

    def obey(self, order: PromptOrder) -> None:
        if order.kind == "typed" and self._prompt and self._prompt.has_terminal:
            self._prompt.type(order.text.encode(ENCODING))
        elif order.kind == "typed":
            self._typed_ahead += order.text.encode(ENCODING)
        elif order.kind == "interrupt" and self._prompt and self._is_main:
            self._signal(channel.INTERRUPT)
        elif order.kind == "resize":
            self._size = order.size
            if self._prompt:
                self._prompt.resize(order.size)
                self._signal(signal.SIGWINCH)

    def show(self, data: bytes) -> None:
        if self.user:
            self.user.send(PromptNews("output", self.number, data.decode(ENCODING)))

    def end(self, ending: NewsKind = "left") -> None:
        """A rank that is still at its prompt goes on."""
        if not self.has_ended:
            self.has_ended, self.ending = True, ending
            self._close_prompt()
            self._on_change(self)

    def _hear(self, message: ChildMessage) -> None:
        if message["event"] == "waiting":
            self.place, self._is_main = message["place"], message["is_main"]
            self.is_known, self.is_unasked, self.is_piped = True, message["is_unasked"], message["is_piped"]
            if self.rank.monitor:
                self.rank.monitor.drain()
            for stream in self.rank.streams:  # what it has printed comes before its prompt
                stream.drain()
            self._on_change(self)
            self._give_terminal()
        elif message["event"] == "answered":
            self.unattended_since = self._loop.time()
        elif message["event"] == "reading" and self.user and self._prompt:
            if typed := self._typed_ahead:
                self._typed_ahead = b""
                self._prompt.type(typed)
            self.user.send(PromptNews("reading", self.number))
        elif message["event"] == "left" and self.user and message["how"] in _TURN_KEPT:
            self._close_prompt()
            ending: NewsKind = "running" if message["how"] == "step" else "left"
            self._timer = self._loop.call_later(_TURN_KEPT[message["how"]], self.end, ending)
        elif message["event"] == "left":
            self.end()

    def _give_terminal(self) -> None:
        if self.user and self._prompt and not self._prompt.has_terminal:
            is_alone = self.rank.world.assignment.world_size == 1 and not self.rank.world.role
            try:
                self._prompt.give_terminal(self._size, "" if is_alone else f"[{self.label}] ")
            except OSError as error:
                self._publish(Notice(f"warning: {self.name} goes on without its prompt: {error.strerror}"))
                self.end()

    def _close_prompt(self) -> None:
        if self._timer:
            self._timer.cancel()
        if prompt := self._prompt:
            self._prompt = None
            prompt.close()

    def _signal(self, signum: int) -> None:
        with contextlib.suppress(OSError):
            os.kill(self.pid, signum)
