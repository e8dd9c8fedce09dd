"""The first launcher's end of one node: its process, its output and its events."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import signal
from collections import deque
from collections.abc import Callable

from dlaunch.launcher import codec
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.output.console import STDERR, STDOUT, Console
from dlaunch.launcher.output.stream import RankStream
from dlaunch.launcher.remote import login
from dlaunch.launcher.remote.hostfile import Host
from dlaunch.launcher.remote.protocol import Command, Event, Request

_LAST_WORDS = 4
# After its stdin closes a node ends at once, so an ssh that lasts has lost its link.
_HANG_UP_PATIENCE = 1.0


class NodeStream(RankStream):
    """Takes the events out of a node's output, and holds back what the login printed before it."""

    def __init__(self, console: Console, fd: int, stream: int, link: Link, has_stdin: bool) -> None:
        super().__init__(console, fd, stream, prefix=b"", log="", shown=False, has_stdin=has_stdin)
        self._link = link
        self.before_hello: deque[bytes] = deque(maxlen=_LAST_WORDS)

    def _emit(self, lines: list[bytes]) -> None:
        plain: list[bytes] = []
        for line in lines:
            text, mark, event = line.partition(self._link.mark)
            if text or not mark:
                (plain if self._shown else self.before_hello).append(text)
            if mark:
                super()._emit(plain)
                plain, self._shown = [], True
                with contextlib.suppress(ValueError):  # cut short by the node's death
                    self._link.hear(codec.loads(Event, event))
        super()._emit(plain)

    def _show_unfinished(self) -> None:
        if self._link.mark in self._splitter.unfinished:
            self._timer = None
        else:
            super()._show_unfinished()


class Link:
    def __init__(self, host: Host, mark: str, console: Console, on_event: Callable[[Link, Event], None]):
        self.host, self.mark, self._console, self._on_event = host, mark.encode(), console, on_event
        self.is_local = False
        self.ready: Event | None = None
        self.joined = False  # it was told to join the rendezvous
        self.has_run = False  # ranks
        self.dismissed = False
        self.outcome: Outcome | None = None  # as the node itself told it
        self.streams: dict[int, NodeStream] = {}
        self._process: asyncio.subprocess.Process | None = None

    async def run(self, ssh: list[str], request: Request) -> Failure | None:
        """Returns when the process has ended; with a failure if the node did not say how."""
        argv = login.NODE_COMMAND
        if not self.is_local:
            argv = [*ssh, "--", self.host.login, f"exec {shlex.join(argv)}"]
        try:
            self._process = await self._spawn(argv, request.stdin)
        except OSError as error:
            hint = "" if self.is_local else "Install an ssh client, or name one in DLAUNCH_SSH."
            return self.failure(f"cannot run {argv[0]}: {error.strerror}", hint=hint)
        self._write(codec.dumps(request))
        if self.dismissed:
            self.hang_up()
        status = await self._process.wait()
        for stream in self.streams.values():
            stream.close()
        return None if self.outcome or self.dismissed else self._explain(status)

    async def _spawn(self, argv: list[str], stdin: int) -> asyncio.subprocess.Process:
        theirs = {}
        try:
            for stream in (STDOUT, STDERR):
                ours, theirs[stream] = os.pipe()
                self.streams[stream] = NodeStream(self._console, ours, stream, self, stdin >= 0)
            return await asyncio.create_subprocess_exec(
                *argv,
                stdin=asyncio.subprocess.PIPE,
                stdout=theirs[STDOUT],
                stderr=theirs[STDERR],
                pass_fds=[stdin] if stdin >= 0 else [],
                # `python -m` would import the user's files in place of the standard library's.
                cwd=os.sep if self.is_local else None,
                # Away from the terminal: Ctrl-C would end ssh, and reach a local node twice.
                start_new_session=True,
            )
        finally:
            for fd in [*theirs.values(), *([stdin] if stdin >= 0 else [])]:
                os.close(fd)

    def hear(self, event: Event) -> None:
        if event.topic == "ready":
            self.ready = event
        self.has_run |= event.topic == "start"
        self.outcome = event.outcome or self.outcome
        self._on_event(self, event)

    def send(self, command: Command | None) -> None:
        """None is a sign of life."""
        self._write(codec.dumps(command) if command else b"")

    def _write(self, line: bytes) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(line + b"\n")

    def hang_up(self) -> None:
        self.dismissed = True
        if self._process and self._process.stdin:
            self._process.stdin.close()
            asyncio.get_running_loop().call_later(_HANG_UP_PATIENCE if self.ready else 0, self._kill)

    def hang_up_if_idle(self) -> None:
        self.streams[STDERR].drain()
        if not self.has_run:
            self.hang_up()

    def _kill(self) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with its ProxyCommand

    def failure(self, why: str, *, detail: str = "", hint: str = "", code: int = EXIT_LAUNCHER) -> Failure:
        message = f"cannot start on {self.host.login}: {why}"
        return Failure("startup", message, code, self.host.name, detail=detail, hint=hint, retry=False)

    def _explain(self, status: int) -> Failure:
        how = f"{'its launcher' if self.is_local else 'ssh'} ended with status {status}"
        if self.ready:
            return Failure("node-lost", f"lost {self.host.login}: {how}", EXIT_LAUNCHER, self.host.name)
        words = b"\n".join(filter(None, self.streams[STDERR].before_hello)).decode(errors="replace")
        hint = "" if self.is_local else login.fix_for(self.host, status, words)
        return self.failure(how, detail=words, hint=hint)
