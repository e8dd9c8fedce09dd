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
from dataclasses import replace

from dlaunch.launcher import codec, events, launch
from dlaunch.launcher.agent.runtime import Handover
from dlaunch.launcher.child.channel import JOB_SIGNALS
from dlaunch.launcher.config import configure
from dlaunch.launcher.errors import EXIT_LAUNCHER, RequestError
from dlaunch.launcher.failure.outcome import Outcome
from dlaunch.launcher.output.console import STDERR, STDOUT, Console
from dlaunch.launcher.remote import protocol
from dlaunch.launcher.remote.protocol import Alive, Command, JoinCommand, NodeMessage, NodeRequest, Ready
from dlaunch.store import net
from dlaunch.store.errors import DlaunchError


class ControlPipe:
    """The launcher's lines. When they end, so does this process, and its guardian clears the ranks away."""

    def __init__(self) -> None:
        self._fd, self._buffer = os.dup(0), bytearray()
        self._poller = select.poll()
        self._poller.register(self._fd, select.POLLIN)

    def read(self, patience: float | None = None) -> bytes:
        while True:
            line, newline, rest = self._buffer.lstrip().partition(b"\n")
            if newline:
                self._buffer = rest
                return bytes(line)
            heard = self._poller.poll(patience and min(patience * 1000, 2**31 - 1))
            if not heard or not (data := os.read(self._fd, 1 << 16)):
                os._exit(EXIT_LAUNCHER)
            self._buffer = line + data


class Node:
    def __init__(self, request: NodeRequest) -> None:
        self._request = request
        self._handover = Handover(request.node_id, request.launch_id)
        self._join: queue.SimpleQueue[JoinCommand] = queue.SimpleQueue()
        self._console: Console | None = None  # while the agent runs, all output goes through it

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
            elif console := self._console:
                console.call_from_thread(self.send, Alive())
            else:
                self.send(Alive())

    def run(self) -> Outcome:
        request, wanted = self._request, self._request.launch
        ssh_addresses = os.environ.get("SSH_CONNECTION", "").split()[::2] if request.over_ssh else []
        _enter_environment(request)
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
            return launch.run_node(config, self._relay, replace(self._handover, listener=listener))
        finally:
            self._console = None

    def _relay(self, console: Console) -> events.Subscriber:
        self._console, console.reaches_terminal = console, self._request.terminals
        # The store's address may hold a password. The end is told last of all, however the node ends.
        return lambda event: (
            None if isinstance(event, events.StoreLocated | events.JobEnded) else self.send(event)
        )

    def send(self, message: NodeMessage, stream: int = STDERR) -> None:
        line = protocol.encode(message, self._request.mark)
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
        sys.exit("this host has another version of dlaunch; install the same one on every host")
    node = Node(request := codec.build(NodeRequest, fields))
    for stream in (STDOUT, STDERR):  # what came before is the login's
        node.send(Alive(), stream)
    threading.Thread(target=node.obey, args=(pipe,), daemon=True).start()
    try:
        outcome = node.run()
    except (DlaunchError, OSError) as error:
        outcome = launch.failed_start(error)
    for signum in JOB_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    node.send(events.JobEnded(request.launch.job_id or "", outcome))
    sys.exit(outcome.exit_code)


def _enter_environment(request: NodeRequest) -> None:
    stdin = request.stdin if request.stdin >= 0 else os.open(os.devnull, os.O_RDONLY)
    os.dup2(stdin, 0)
    os.close(stdin)
    try:
        os.chdir(request.folder)
    except OSError as error:
        raise RequestError(
            f"cannot enter the folder {request.folder}: {error.strerror}; "
            "start from a folder that every host has"
        ) from None
    os.environ.update(request.env, PWD=request.folder)
    if request.over_ssh:
        # The checks of the program must see what the ranks will.
        sys.path[:0] = filter(None, request.env.get("PYTHONPATH", "").split(os.pathsep))
        for signum in JOB_SIGNALS:  # whatever sshd or the login shell ignored
            signal.signal(signum, signal.SIG_DFL)


if __name__ == "__main__":
    main()
