"""The program that the ssh launcher starts on each host: one agent, steered through stdin."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import select
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from dlaunch.launcher import codec, events, launch
from dlaunch.launcher.agent.runtime import Handover
from dlaunch.launcher.child import origins
from dlaunch.launcher.child.channel import JOB_SIGNALS
from dlaunch.launcher.config import configure
from dlaunch.launcher.errors import EXIT_LAUNCHER, RequestError
from dlaunch.launcher.failure.outcome import Outcome
from dlaunch.launcher.output.console import STDERR, STDOUT, Console
from dlaunch.launcher.remote import protocol
from dlaunch.launcher.remote.protocol import (
    Alive,
    Command,
    JoinCommand,
    NodeMessage,
    NodeRequest,
    Ready,
    StdinTaken,
)
from dlaunch.launcher.remote.stdin import StdinReceiver
from dlaunch.launcher.terminal.messages import TerminalLink
from dlaunch.store import net
from dlaunch.store.errors import DlaunchError
from dlaunch.store.retry import BlockingCall

if TYPE_CHECKING:
    from dlaunch.launcher.remote.sync.receiver import SnapshotReceiver

_LAST_ACT = 0.2  # well within FENCE


class ControlPipe:
    """The launcher's lines. When they end, so does this process, and its guardian clears the ranks away."""

    def __init__(self) -> None:
        self._fd, self._buffer = os.dup(0), bytearray()
        self._poller = select.poll()
        self._poller.register(self._fd, select.POLLIN)
        self.on_end: Callable[[], None] | None = None

    def read(self, patience: float | None = None) -> bytes:
        while True:
            line, newline, rest = self._buffer.lstrip().partition(b"\n")
            if newline:
                self._buffer = rest
                return bytes(line)
            self._buffer = line + self._receive(patience)

    def read_data(self, size: int, patience: float | None) -> bytes:
        while len(self._buffer) < size:
            self._buffer += self._receive(patience)
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return bytes(data)

    def _receive(self, patience: float | None) -> bytes:
        heard = self._poller.poll(patience and min(patience * 1000, 2**31 - 1))
        if not heard or not (data := os.read(self._fd, 1 << 16)):
            if self.on_end:  # a hung file system must not keep the ranks alive
                BlockingCall(self.on_end).wait(_LAST_ACT)
            os._exit(EXIT_LAUNCHER)
        return data


class Node:
    def __init__(self, request: NodeRequest) -> None:
        self._request = request
        # On the stream where prompts are, so that a secret is hidden before it is asked for.
        stream = STDOUT if STDOUT in request.terminal.streams else STDERR
        self._terminal = TerminalLink(request.terminal, lambda message: self.send(message, stream))
        self._handover = Handover(request.node_id, request.launch_id, terminal=self._terminal)
        self._stdin = (
            StdinReceiver(lambda: self._send_from_thread(StdinTaken())) if request.sends_stdin else None
        )
        self._join: queue.SimpleQueue[JoinCommand] = queue.SimpleQueue()
        self._console: Console | None = None  # while the agent runs, all output goes through it
        self.sync: SnapshotReceiver | None = None
        if request.sync:
            from dlaunch.launcher.remote.sync import receiver

            self.sync = receiver.SnapshotReceiver(request.sync, self._send_from_thread)

    def obey(self, pipe: ControlPipe) -> None:
        # A dropped link closes nothing, so over ssh silence counts as the end too.
        patience = self._request.launch.node_timeout if self._request.over_ssh else None
        while True:
            command = codec.loads(Command, pipe.read(patience))
            if command.join:
                self._join.put(command.join)
            elif command.signal:
                os.kill(os.getpid(), command.signal)
            elif event := command.stop or command.gone:
                self._handover.inbox.post(event)
            elif command.data is not None and self.sync:
                self.sync.feed(pipe.read_data(command.data, patience))
            elif command.taken and self.sync:
                self.sync.hear(command.taken)
            elif command.terminal:
                self._terminal.inbox.post(command.terminal)
            elif command.stdin is not None and self._stdin:
                self._stdin.receive(command.stdin)
            else:
                self._send_from_thread(Alive())

    def _send_from_thread(self, message: NodeMessage) -> None:
        if console := self._console:
            console.call_from_thread(self.send, message)
        else:
            self.send(message)

    def run(self) -> Outcome:
        request, wanted = self._request, self._request.launch
        ssh_addresses = os.environ.get("SSH_CONNECTION", "").split()[::2] if request.over_ssh else []
        _enter_environment(request, self._stdin.fd if self._stdin else request.stdin)
        folder, wanted = self.sync.enter(wanted) if self.sync else (request.folder, wanted)
        _enter_folder(folder)
        if request.over_ssh or self.sync:  # the checks of the program must see what the ranks will
            sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
            sys.path[:] = origins.standard_first()
        wanted = replace(wanted, python=wanted.python and os.path.expanduser(wanted.python))
        # Any node may turn out to be the first that works. A port that the kernel picks cannot clash.
        listener = None if wanted.store else net.listen(net.LOOPBACK if request.loopback_only else "", 0)
        port = listener.getsockname()[1] if listener else 0
        config = configure.configure(replace(wanted, store=wanted.store or f"tcp://{net.LOOPBACK}:{port}"))
        self.send(Ready(port, ssh_addresses))
        join = self._join.get()
        if listener and join.node_rank != 0:
            listener.close()
            listener, config = None, replace(config, store=replace(config.store, url=join.store.url()))
        nodes = replace(
            config.rendezvous, expected_hosts=join.expected_hosts, started_nodes=join.started_nodes
        )
        config = replace(config, node_rank=join.node_rank, rendezvous=nodes)
        try:
            return launch.run_node(
                config, self._relay, replace(self._handover, listener=listener, code=self.sync)
            )
        finally:
            self._console = None

    def _relay(self, console: Console) -> events.Subscriber:
        self._console = console
        # The store's address may hold a password. The end is told last of all, however the node ends.
        return lambda event: (
            None if isinstance(event, events.StoreLocated | events.JobEnded) else self.send(event)
        )

    def send(self, message: NodeMessage, stream: int = STDERR) -> None:
        line = protocol.encode(message, self._request.mark)
        if isinstance(message, events.Output):  # so that a slow link holds up the stream that fills it
            stream = message.stream
        if self._console:
            self._console.relay(stream, line)
            return
        with contextlib.suppress(BrokenPipeError), open(stream, "wb", closefd=False) as file:
            file.write(line)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    pipe = ControlPipe()
    fields = json.loads(pipe.read())
    if fields.get("version") != protocol.VERSION:
        sys.exit(f"{protocol.OTHER_VERSION}; install the same one on every host")
    node = Node(request := codec.build(NodeRequest, fields))
    for stream in (STDOUT, STDERR):  # what came before is the login's
        node.send(Alive(), stream)
    pipe.on_end = node.sync.abandon if node.sync else None
    threading.Thread(target=node.obey, args=(pipe,), daemon=True).start()
    try:
        outcome = node.run()
    except (DlaunchError, OSError) as error:
        outcome = launch.failed_start(error)
    for signum in JOB_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    node.send(events.JobEnded(request.launch.job_id or "", outcome))
    if node.sync:
        node.sync.leave()
    sys.exit(outcome.exit_code)


def _enter_environment(request: NodeRequest, stdin: int) -> None:
    stdin = stdin if stdin >= 0 else os.open(os.devnull, os.O_RDONLY)
    os.dup2(stdin, 0)
    os.close(stdin)
    os.environ.update(request.env)
    if request.over_ssh:
        for signum in JOB_SIGNALS:  # whatever sshd or the login shell ignored
            signal.signal(signum, signal.SIG_DFL)


def _enter_folder(folder: str) -> None:
    try:
        os.chdir(folder)
    except OSError as error:
        raise RequestError(
            f"cannot enter the folder {folder}: {error.strerror}; "
            "start from a folder that every host has, or send it with --sync"
        ) from None
    os.environ["PWD"] = folder


if __name__ == "__main__":
    main()
