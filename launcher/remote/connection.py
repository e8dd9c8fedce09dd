"""The ssh launcher's end of one node: its process, its output and its messages."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Iterable

from dlaunch.launcher import codec, formatting
from dlaunch.launcher.config.hostfile import Host
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.events import JobEnded, Joined
from dlaunch.launcher.failure import verdict
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.output.console import STDERR, STDOUT, Console
from dlaunch.launcher.output.lines import LineSplitter
from dlaunch.launcher.output.stream import RankStream
from dlaunch.launcher.remote import login
from dlaunch.launcher.remote.protocol import (
    Alive,
    Command,
    Decoder,
    NodeMessage,
    NodeNews,
    NodeRequest,
    Ready,
)
from dlaunch.launcher.terminal.messages import PromptOrder, ToNode

_LOGIN_LINES = 4
# After its stdin closes a node ends at once, so an ssh that lasts has lost its link.
_HANG_UP_PATIENCE = 1.0


class NodeStream(RankStream):
    """Takes the messages out of a node's output, and holds back what the login printed before it."""

    def __init__(
        self,
        console: Console,
        fd: int,
        stream: int,
        request: NodeRequest,
        hear: Callable[[NodeMessage], None],
    ) -> None:
        super().__init__(console, fd, stream, prefix=b"", log="", shown=False, has_stdin=False)
        self._hear, self._decoder = hear, Decoder(request.mark)
        self._login = LineSplitter()

    @property
    def login_lines(self) -> list[str]:
        return self._login.tail()

    def _feed(self, data: bytes) -> None:
        for part in self._decoder.feed(data):
            if not isinstance(part, bytes):
                self._shown = True
                self._hear(part)
            elif self._shown:
                super()._feed(part)
            else:
                self._login.feed(part)

    def _finish(self) -> None:
        if rest := self._decoder.finish():
            super()._feed(rest)
        super()._finish()


class RemoteNode:
    def __init__(self, host: Host, console: Console, hear: Callable[[RemoteNode, NodeNews], None]) -> None:
        self.host, self._console, self._on_message = host, console, hear
        self._loop = asyncio.get_running_loop()
        self.id = os.urandom(6).hex()
        self.is_local = False
        self.ready: Ready | None = None
        self.attempt = -1  # the last in which it ran ranks
        self.outcome: Outcome | None = None  # as the node itself told it
        self.node_rank: int | None = None  # that it was told to claim
        self.is_successor = False
        self.answered, self.hung_up = asyncio.Event(), asyncio.Event()
        self.streams: list[NodeStream] = []  # stdout, stderr
        self._process: asyncio.subprocess.Process | None = None
        self._why_hung_up: Failure | None = None

    @property
    def is_hung_up(self) -> bool:
        return self.hung_up.is_set()

    @property
    def login_words(self) -> str:
        """What ssh and the login wrote to stderr."""
        return "\n".join(self.streams[-1].login_lines) if self.streams else ""

    def successor(self) -> RemoteNode:
        """A new node on the same host."""
        node = RemoteNode(self.host, self._console, self._on_message)
        node.is_local, node.node_rank, node.is_successor = self.is_local, self.node_rank, True
        return node

    async def run(self, shell: login.RemoteShell, request: NodeRequest) -> Failure | None:
        """Returns when the process has ended, with what the other nodes and the user are to hear of that."""
        if self.is_hung_up:
            return self._why_hung_up
        self.streams.clear()  # of a login that was dropped
        argv = login.NODE_COMMAND if self.is_local else shell.command(self.host)
        try:
            self._process = await self._spawn(argv, request)
        except OSError as error:
            hint = "" if self.is_local else "Install an ssh client, or name one in DLAUNCH_SSH."
            return self.start_failure(f"cannot run {argv[0]}: {error.strerror}", hint=hint)
        self._write(codec.dumps(request))
        if self.is_hung_up:
            self.hang_up()
        status = await self._process.wait()
        for stream in self.streams:
            stream.close()
        return self._why_hung_up if self.is_hung_up and not self.outcome else self._explain(shell, status)

    async def _spawn(self, argv: list[str], request: NodeRequest) -> asyncio.subprocess.Process:
        theirs, stdin = {}, [request.stdin] if request.stdin >= 0 else []
        try:
            for stream in (STDOUT, STDERR):
                ours, theirs[stream] = os.pipe()
                self.streams.append(NodeStream(self._console, ours, stream, request, self._hear))
            return await asyncio.create_subprocess_exec(
                *argv,
                stdin=asyncio.subprocess.PIPE,
                stdout=theirs[STDOUT],
                stderr=theirs[STDERR],
                pass_fds=stdin,
                # `python -m` would import the user's files in place of the standard library's.
                cwd=os.sep if self.is_local else None,
                # Away from the terminal: Ctrl-C would end ssh, and reach a local node twice.
                start_new_session=True,
            )
        finally:
            for fd in [*theirs.values(), *stdin]:
                os.close(fd)

    def _hear(self, message: NodeMessage) -> None:
        self.answered.set()
        if isinstance(message, JobEnded):
            self.outcome = message.outcome
        elif not isinstance(message, Alive):
            self.ready = message if isinstance(message, Ready) else self.ready
            self.attempt = message.attempt if isinstance(message, Joined) else self.attempt
            self._on_message(self, message)

    def send(self, command: Command | None) -> None:
        """None is a heartbeat."""
        self._write(codec.dumps(command) if command else b"")

    async def send_data(self, pieces: Iterable[bytes]) -> None:
        """As fast as the node takes them. Other commands pass between the pieces."""
        assert self._process and self._process.stdin, "the node has asked for them"
        stdin = self._process.stdin
        with contextlib.suppress(ConnectionError):  # `run` tells of its end
            for piece in pieces:
                if stdin.is_closing():
                    return
                stdin.write(b"%s\n%s" % (codec.dumps(Command(data=len(piece))), piece))
                await stdin.drain()
            self.send(Command(data=0))

    def tell(self, message: ToNode) -> None:
        self.send(Command(terminal=message))

    def order(self, order: PromptOrder) -> None:
        self.tell(ToNode("prompt", prompt=order))

    def send_stdin(self, chunk: str) -> None:
        self.send(Command(stdin=chunk))

    def _write(self, line: bytes) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(line + b"\n")

    def hang_up_if_frozen(self, patience: float) -> None:
        """Its ssh would never end, and no other node may be left to notice."""
        asked = self._loop.time()

        def check() -> None:
            # ssh carries both streams in one window, so the answer may be behind either.
            if any(map(self._console.is_congested, (STDOUT, STDERR))):
                self.hang_up_if_frozen(patience)
            elif not self.outcome and all(stream.last_output < asked for stream in self.streams):
                self.hang_up(self._loss(f"its launcher did not answer for {formatting.duration(patience)}"))

        self.send(Command())
        self._loop.call_later(patience, check)

    def hang_up(self, why: Failure | None = None) -> None:
        self._why_hung_up = self._why_hung_up or why
        self.hung_up.set()
        if self._process and self._process.stdin:
            self._process.stdin.close()
            self._loop.call_later(_HANG_UP_PATIENCE if self.ready else 0, self._kill)

    def _kill(self) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with its ProxyCommand

    def start_failure(
        self, why: str, *, detail: str = "", hint: str = "", code: int = EXIT_LAUNCHER
    ) -> Failure:
        message = f"cannot start on {self.host.login}: {why}"
        return Failure("startup", message, code, self.host.name, detail=detail, hint=hint, retry=False)

    def _loss(self, how: str, hint: str = "") -> Failure:
        return Failure(
            "node-lost", f"lost {self.host.login}: {how}", EXIT_LAUNCHER, self.host.name, hint=hint
        )

    def _explain(self, shell: login.RemoteShell, status: int) -> Failure | None:
        if self.outcome:
            cause = self.outcome.cause
            if cause is None or cause.kind == "stopped":
                return cause
            if self.attempt < 0:
                return self.start_failure(cause.message, hint=cause.hint, code=cause.exit_code)
            return self._loss(verdict.headline(cause), cause.hint)
        how = f"{'its launcher' if self.is_local else shell.name} ended with status {status}"
        if self.ready:
            return self._loss(how)
        words = "\n".join(self.streams[-1].login_lines[-_LOGIN_LINES:])
        return self.start_failure(
            how, detail=words, hint="" if self.is_local else shell.fix_for(self.host, status, words)
        )
