"""The user's end of the ranks' prompts: gives one its turn at a time, and passes on what is typed."""

from __future__ import annotations

import asyncio
import re
from typing import Protocol

from dlaunch.launcher.terminal.messages import ENCODING, OrderKind, PromptNews, PromptOrder, Size

# The rank's terminal echoes and edits, and Ctrl-C comes as a key. Ctrl-Z and Ctrl-\ stay signals.
PROMPT_MODES = ("ECHO", "ICANON", "IEXTEN", "INTR")

_CTRL_C = b"\x03"
_LINE = re.compile(rb"[^\r\n]*([\r\n]?)")
# A command may read keys itself, without saying so.
_PATIENCE = 0.5
_TYPED_AHEAD_KEPT = 5.0  # after a turn: a prompt that comes later is not the one that it was meant for


class PromptNode(Protocol):
    def order(self, order: PromptOrder) -> None: ...


class FrontEnd(Protocol):
    @property
    def size(self) -> Size: ...

    @property
    def is_present(self) -> bool:
        """Can a user see a prompt now?"""

    @property
    def is_taking_secret(self) -> bool:
        """A prompt would show what has been typed of it."""

    def write(self, data: bytes) -> None: ...

    def say(self, text: str) -> None: ...

    def turn_changed(self, news: PromptNews | None) -> None:
        """`news` is what ended the last turn."""

    def interrupted(self, *, again: bool) -> None: ...


class PromptTurns:
    """Typing ahead waits here for the next prompt, which may be another rank's."""

    def __init__(self, front_end: FrontEnd, *, has_keyboard: bool = True) -> None:
        self._front_end, self._has_keyboard = front_end, has_keyboard
        self._waiting: dict[tuple[PromptNode, int], PromptNews] = {}  # in order
        self._current: tuple[PromptNode, PromptNews] | None = None
        self._deferred: PromptNews | None = None  # as the user has been told
        self._timer: asyncio.TimerHandle | None = None
        self._was_interrupted, self._unsent_at = False, 0.0
        self.unsent, self.is_reading = b"", False

    @property
    def node(self) -> PromptNode | None:
        """Of the rank whose turn it is."""
        return self._current[0] if self._current else None

    def hear(self, node: PromptNode, news: PromptNews) -> None:
        is_current = bool(self._current and (self.node, self._current[1].prompt) == (node, news.prompt))
        if news.kind == "waiting" and not is_current:
            self._waiting[node, news.prompt] = news
            if not self._front_end.is_present:
                self._front_end.say(news.advice)
            self.advance()
        elif news.kind in ("left", "running", "taken"):
            self._waiting.pop((node, news.prompt), None)
            if is_current:
                self._end_turn(news)
        elif is_current and news.kind == "output":
            self._front_end.write(news.text.encode(ENCODING))
        elif is_current and news.kind == "reading":
            self._resume()

    def forget(self, node: PromptNode) -> None:
        self._waiting = {key: news for key, news in self._waiting.items() if key[0] is not node}
        if node is self.node:
            self._end_turn(PromptNews("left"))

    def advance(self) -> None:
        """Also when the user has come or gone."""
        if self._current and not self._front_end.is_present:
            node, news = self._current
            self._order("detach")
            self._waiting = {(node, news.prompt): news, **self._waiting}
            self._end_turn(PromptNews("left"))
            self._front_end.say(news.advice)  # --debug-timeout runs from now on
        elif not self._current and self._waiting and self._front_end.is_present:
            key, news = next(iter(self._waiting.items()))
            if not self._front_end.is_taking_secret:
                del self._waiting[key]
                self._begin_turn(key[0], news)
            elif news is not self._deferred:
                self._deferred = news
                self._front_end.say(f"{news.text}; its prompt follows once you have answered rank 0")

    def resize(self) -> None:
        self._order("resize")

    def type(self, data: bytes) -> None:
        *interrupted, data = data.split(_CTRL_C) if self._has_keyboard else [data]
        for before in interrupted:
            again, self._was_interrupted, self.unsent = self._was_interrupted and not before, True, b""
            self._front_end.interrupted(again=again)
            if not again:
                self._order("interrupt")
        self._was_interrupted &= not data
        self.unsent += data
        self._feed()

    def _feed(self) -> None:
        if self.is_reading and self.unsent and (line := _LINE.match(self.unsent)):
            self.unsent = self.unsent[line.end() :]
            self._order("typed", line[0])
            if line[1]:
                self._wait_for_prompt()

    def _wait_for_prompt(self) -> None:
        self.is_reading = False
        if self._has_keyboard:
            self._timer = asyncio.get_running_loop().call_later(_PATIENCE, self._resume)

    def _resume(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.is_reading = True
        self._feed()

    def _begin_turn(self, node: PromptNode, news: PromptNews) -> None:
        if self._has_keyboard and asyncio.get_running_loop().time() - self._unsent_at > _TYPED_AHEAD_KEPT:
            self.unsent = b""
        self._current = node, news
        self._front_end.turn_changed(None)
        self._front_end.say(news.text)
        self._order("attach")
        self._wait_for_prompt()

    def _end_turn(self, news: PromptNews) -> None:
        if self._timer:
            self._timer.cancel()
        self._current, self.is_reading, self._was_interrupted = None, False, False
        self._front_end.turn_changed(news)
        if news.kind == "taken":
            self._front_end.say(news.text)
        self._unsent_at = asyncio.get_running_loop().time()
        self.advance()

    def _order(self, kind: OrderKind, data: bytes = b"") -> None:
        if self._current:
            node, news = self._current
            node.order(PromptOrder(kind, news.prompt, data.decode(ENCODING), self._front_end.size))
