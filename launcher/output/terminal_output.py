"""Shows one source's bytes on the terminal, which it shares with the others."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from dlaunch.launcher.output.console import Console
from dlaunch.launcher.output.terminal_text import TerminalText

# An unfinished line that has stood this long is shown, if it is a progress bar or could be a prompt.
SETTLE = 0.05


class TerminalOutput:
    def __init__(self, console: Console, stream: int, prefix: bytes, *, has_stdin: bool) -> None:
        self._console, self._stream = console, stream
        self._text = TerminalText(prefix)
        self._timer: asyncio.TimerHandle | None = None
        self._is_showing = self._has_stdin = self._was_typed_at = self._has_news = False
        self.sibling: TerminalOutput | None = None  # the same rank's other stream
        if has_stdin:
            self.expect_prompts()

    def expect_prompts(self) -> None:
        """Any unfinished line may be one. It is drawn again after other sources' lines."""
        self._has_stdin = True
        self._console.on_interrupted[self] = self._show_unfinished_soon

    def keys_were_typed(self, *, one_by_one: bool) -> None:
        """If one by one, the source may show them itself, as readline does."""
        self._was_typed_at = self._is_showing
        self._text.is_edited |= self._is_showing and one_by_one

    def prompt_was_answered(self) -> None:
        """The prompt stays on the screen above the answer, and is no part of the next line."""
        if self._is_showing:
            self._is_showing = self._was_typed_at = False
            self._text.take_unfinished()

    def feed(self, data: bytes, is_repeat: Callable[[bytes], bool] | None = None) -> None:
        self._text.columns, self._has_news = self._console.columns, True
        # As `read -s -p` asks on stderr, and `echo` then ends that line on stdout.
        if (asker := self.sibling) and asker._was_typed_at and not self._text.has_unfinished:
            data, asker._was_typed_at = asker._text.take_unfinished() + data, False
            asker.show_unfinished()
        if rows := self._text.feed(data, is_repeat):
            self._is_showing = self._was_typed_at = False
            self._console.rows(self._stream, self, rows)
        if self._text.is_edited:
            self.show_unfinished()
        else:
            self._show_unfinished_soon()

    def show_unfinished(self) -> None:
        if (text := self._text.unfinished()) or self._is_showing:
            self._is_showing = bool(text)
            self._console.open_line(self._stream, self, text)

    def finish(self) -> None:
        self._console.on_interrupted.pop(self, None)
        if (rows := self._text.finish()) or self._is_showing:
            self._is_showing = False
            self._console.rows(self._stream, self, rows)

    def _show_unfinished_soon(self) -> None:
        if self._timer is None and self._text.has_unfinished:
            self._timer = asyncio.get_running_loop().call_later(SETTLE, self._on_settled)

    def _on_settled(self) -> None:
        self._timer, has_news, self._has_news = None, self._has_news, False
        # A bar that stands still is not drawn again over an open line, which may be its own rank's prompt.
        is_old_bar = self._text.is_redrawing and not (has_news or self._text.is_edited)
        if is_old_bar and self._console.has_open_line(self._stream):
            return
        if self._has_stdin or self._text.is_redrawing:
            self.show_unfinished()
