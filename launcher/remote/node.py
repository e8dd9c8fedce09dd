"""The program that the first launcher starts on each host: one agent, steered through stdin."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import queue
import select
import signal
import sys
import threading

from dlaunch.launcher import codec, launch
from dlaunch.launcher.child.channel import JOB_SIGNALS
from dlaunch.launcher.config import configure
from dlaunch.launcher.errors import EXIT_LAUNCHER, UsageError
from dlaunch.launcher.failure.outcome import Outcome
from dlaunch.launcher.remote import login
from dlaunch.launcher.remote.protocol import VERSION, Command, Event, Go, Request
from dlaunch.store.address import join_host_port
from dlaunch.store.errors import DlaunchError
from dlaunch.store.net import listen
from dlaunch.store.tcp.server import StoreServer

# Every node has been sent the outcome by then, and needs only to read it.
_LINGER = 2.0


class Lifeline:
    """The launcher's lines. When they end, so does this process, and its guardian clears the ranks away."""

    def __init__(self) -> None:
        self._fd, self._buffer = os.dup(0), bytearray()
        self._poller = select.poll()
        self._poller.register(self._fd, select.POLLIN)
        self.go: queue.SimpleQueue[Go] = queue.SimpleQueue()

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

    def obey(self, patience: float | None) -> None:
        while True:
            command = codec.loads(Command, self.read(patience))
            if command.go:
                self.go.put(command.go)
            if command.signal:
                os.kill(os.getpid(), command.signal)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    lifeline = Lifeline()
    fields = json.loads(lifeline.read())
    if fields.get("version") != VERSION:
        sys.exit("this host has another version of dlaunch; install the same one on every host")
    request = codec.build(Request, fields)
    # A dropped link closes nothing, so over ssh silence counts as the end too.
    patience = request.launch.node_timeout if request.over_ssh else None
    threading.Thread(target=lifeline.obey, args=(patience,), daemon=True).start()
    for stream in (1, 2):
        _tell(request, Event("hello"), stream)
    try:
        outcome = _take_part(request, lifeline)
    except (DlaunchError, OSError) as error:
        outcome = launch.failed_start(error)
    for signum in JOB_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    _tell(request, Event("end", outcome=outcome))
    sys.exit(outcome.exit_code)


def _take_part(request: Request, lifeline: Lifeline) -> Outcome:
    ssh_addresses = os.environ.get("SSH_CONNECTION", "").split()[::2] if request.over_ssh else []
    _settle_in(request)
    # Any node may turn out to be the first that works. A port that the kernel picks cannot clash.
    listener = None if request.launch.store else listen("127.0.0.1" if request.loopback_only else "", 0)
    port = listener.getsockname()[1] if listener else 0
    config = configure.configure(
        dataclasses.replace(request.launch, store=request.launch.store or _url("127.0.0.1", port))
    )
    _tell(request, Event("ready", port=port, ssh_addresses=ssh_addresses))
    go = lifeline.go.get()
    rules = dataclasses.replace(
        config.rendezvous, expected_hosts=go.expected_hosts, started_nodes=go.started_nodes
    )
    if rules.tolerant:  # no use in waiting for a host whose login failed
        nodes = len(go.expected_hosts)
        rules = dataclasses.replace(rules, min_nodes=nodes, max_nodes=nodes)
    config = dataclasses.replace(config, node_rank=go.node_rank, rendezvous=rules, relay_mark=request.mark)
    with contextlib.ExitStack() as stack:
        if listener and go.serves:
            server = StoreServer(listener, config.store.token)
            server.start()
            stack.callback(server.close, linger=_LINGER)
        elif listener:
            listener.close()
            config = dataclasses.replace(config, store=dataclasses.replace(config.store, url=_store_url(go)))
        return launch.run_node(config)


def _settle_in(request: Request) -> None:
    stdin = request.stdin if request.stdin >= 0 else os.open(os.devnull, os.O_RDONLY)
    os.dup2(stdin, 0)
    os.close(stdin)
    try:
        os.chdir(request.folder)
    except OSError as error:
        raise UsageError(
            f"cannot enter the folder {request.folder}: {error.strerror}; "
            "start from a folder that every host has"
        ) from None
    os.environ.update(request.env, PWD=request.folder)
    if request.over_ssh:
        # The checks of the program must see what the ranks will.
        sys.path[:0] = filter(None, request.env.get("PYTHONPATH", "").split(os.pathsep))
        for signum in JOB_SIGNALS:  # whatever sshd or the login shell ignored
            signal.signal(signum, signal.SIG_DFL)


def _store_url(go: Go) -> str:
    """The name may be an alias that only ssh knows, or mean a loopback address here."""
    found = login.resolve(go.store_name) if go.store_name else []
    usable = found and not any(map(login.is_loopback, found))
    return _url(go.store_name if usable else go.store_address, go.store_port)


def _url(host: str, port: int) -> str:
    return f"tcp://{join_host_port(host, port)}"


def _tell(request: Request, event: Event, stream: int = 2) -> None:
    with contextlib.suppress(BrokenPipeError), open(stream, "wb", closefd=False) as file:
        file.write(event.line(request.mark) + b"\n")


if __name__ == "__main__":
    main()
