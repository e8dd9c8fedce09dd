"""A node's side: gives its ranks a terminal wherever the launcher has one, and a pipe elsewhere."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence

from dlaunch.launcher.child.channel import TERMINAL_FD
from dlaunch.launcher.events import Notice
from dlaunch.launcher.output.console import Console
from dlaunch.launcher.output.routing import Route
from dlaunch.launcher.output.stream import RankStream
from dlaunch.launcher.terminal.messages import ENCODING, FromNode, PromptOrder, TerminalLink
from dlaunch.launcher.terminal.ptys import Pty, PtyStream
from dlaunch.launcher.terminal.rank_input import OwnPtyInput, PtyInput, RankInput, note_typing


class RankTerminals:
    def __init__(self, console: Console, link: TerminalLink, publish: Callable[[Notice], None]) -> None:
        self._console, self.link, self._publish = console, link, publish
        self._size = link.info.size
        self._ptys: weakref.WeakSet[Pty] = weakref.WeakSet()
        self._input: RankInput | None = None
        self._prompting: Sequence[RankStream] = ()  # rank 0's
        self.on_prompt: Callable[[PromptOrder], None] = lambda _: None
        console.stand_for(link.info.streams, self._size[1])

    async def run(self, on_resize: Callable[[], None]) -> None:
        while message := await self.link.inbox.get():
            if message.kind == "resize" and message.size != self._size:
                self._size, self._console.columns = message.size, message.size[1]
                # Rank 0's controlling terminal comes last, since the kernel signals its change at once.
                for pty in sorted(self._ptys, key=lambda each: each.on_control is not None):
                    pty.resize(message.size)
                on_resize()
            elif message.kind == "typed" and self._input:
                data, outputs = message.text.encode(ENCODING), [each.terminal for each in self._prompting]
                note_typing(self._console, outputs, data, self._input.modes)
                self._input.type(data)
            elif message.kind == "hang-up" and self._input:
                self._input.hang_up()
            elif message.prompt:
                self.on_prompt(message.prompt)

    def open_stream(self, stream: int, route: Route, *, has_stdin: bool) -> tuple[RankStream, int]:
        """With the rank's end, which the caller closes."""
        if route.shown and self._console.is_terminal(stream) and (pty := self._open_pty()):
            return PtyStream(self._console, pty, stream, has_stdin=has_stdin, **vars(route)), pty.slave
        ours, theirs = os.pipe()
        return RankStream(self._console, ours, stream, has_stdin=has_stdin, **vars(route)), theirs

    def variables(self, stdout: RankStream, *, has_stdin: bool) -> dict[str, str]:
        """On a terminal, `git log` and `help` start a pager, which would wait for keys that never come."""
        has_keys = has_stdin and self.link.info.has_keyboard
        return {"PAGER": "cat", "GIT_PAGER": "cat"} if isinstance(stdout, PtyStream) and not has_keys else {}

    def open_input(self, streams: Sequence[RankStream]) -> dict[int, int]:
        """Rank 0's stdin and controlling terminal, as {its number: ours}, which the caller closes."""
        self.close_input()
        self._prompting, info, send = streams, self.link.info, self.link.send
        send(FromNode("stdin"))
        if len(outputs := [stream.terminal for stream in streams if stream.terminal]) == 2:
            outputs[0].sibling, outputs[1].sibling = outputs[1], outputs[0]
        slave = self._open_keyboard(streams) if info.has_keyboard else None
        if 0 not in info.streams:
            return {0: os.dup(0), **({} if slave is None else {TERMINAL_FD: slave})}
        if slave is None:
            reader, writer = os.pipe()
            self._input, fds = RankInput(writer, send), {0: reader}
        else:
            fds = {0: os.dup(slave), TERMINAL_FD: slave}
        assert self._input
        self._input.listen()
        return fds

    def close_input(self) -> None:
        if self._input:
            self._input.close()
            self._input = None

    def _open_keyboard(self, streams: Sequence[RankStream]) -> int | None:
        """Programs set their input's modes through stdout too, so the two are one terminal where they can."""
        is_stdin = 0 in self.link.info.streams
        shared = [stream.pty for stream in streams if is_stdin and isinstance(stream, PtyStream)]
        if not (pty := shared[0] if shared else self._open_pty()):
            return None
        try:
            self._input = (PtyInput if shared else OwnPtyInput)(pty, self.link.send)
        except OSError as error:
            self._warn(error)
            if not shared:
                os.close(pty.slave)
                pty.close()
            return None
        return os.dup(pty.slave) if shared else pty.slave

    def _open_pty(self) -> Pty | None:
        try:
            self._ptys.add(pty := Pty(self._size))
        except OSError as error:
            self._warn(error)
            return None
        return pty

    def _warn(self, error: OSError) -> None:
        host = os.uname().nodename
        self._publish(
            Notice(
                f"warning: {host} cannot give every rank a terminal ({error.strerror}); the rest get pipes. "
                "The limit is `sysctl kernel.pty.max`"
            )
        )
