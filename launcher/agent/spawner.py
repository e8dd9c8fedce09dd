"""The agent's side of the guardian and the fork server: start processes, hear of their ends, clear up."""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import signal
import socket
from collections.abc import Callable, Collection
from typing import Protocol

from dlaunch.launcher.agent.fork_server import ForkServer
from dlaunch.launcher.agent.helpers import BOOT, FIRST_FORK_SERVER_TAG, RANK_VARIABLES, HelperProcesses
from dlaunch.launcher.agent.interface import Input, Leftovers, LeftoversEnded, NodeFault
from dlaunch.launcher.agent.preloader import Preloader
from dlaunch.launcher.agent.supervisor import ParentDied
from dlaunch.launcher.child import channel, jax_cluster, system
from dlaunch.launcher.child_channel import ChildChannel, ChildMessage
from dlaunch.launcher.config.former_launcher import with_local_rank
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.config.preload import LEARNING_RULES, Preload
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.events import Notice
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.output.console import STDERR, Console
from dlaunch.launcher.output.stream import RankStream
from dlaunch.launcher.tasks import Tasks

# What dlaunch itself sets in a rank is not a change of the script's.
_LEARNING = json.dumps({**LEARNING_RULES, "rank_variables": [*RANK_VARIABLES, *jax_cluster.RANK_VARIABLES]})


class Child(Protocol):
    """Hears what becomes of a process that was asked for."""

    def started(self, pid: int) -> None: ...

    def not_started(self, reason: str) -> None: ...

    def exited(self, status: int) -> None: ...


class Spawner:
    def __init__(
        self,
        config: JobConfig,
        helpers: HelperProcesses,
        console: Console,
        post: Callable[[Input], None],
        publish: Callable[[Notice], None],
        tasks: Tasks,
    ) -> None:
        self._program, self._helpers, self._post = config.program, helpers, post
        self._local_rank_flag = config.local_rank_flag
        self._loop, self._host = asyncio.get_running_loop(), os.uname().nodename
        self._guardian = ChildChannel(helpers.guardian.dup(), self._on_message, self._on_guardian_gone)
        self._starting_servers: dict[int, ForkServer] = {}  # by tag
        self._server_tags = itertools.count(FIRST_FORK_SERVER_TAG - 1, -1)
        self._tags = itertools.count()
        self._starting: dict[int, tuple[ChildChannel, Child]] = {}  # by tag, with the parent
        self._running: dict[int, tuple[ChildChannel, Child]] = {}  # by pid
        self._replies: dict[str, asyncio.Future[ChildMessage]] = {}
        self.signals_seen: dict[int, float] = {}  # when the guardian last got each
        self._import_output: RankStream | None = None
        first = None
        if helpers.fork_server:
            first = self._adopt(helpers.fork_server, FIRST_FORK_SERVER_TAG)
            self._import_output = RankStream(
                console, helpers.fork_server_output, STDERR, prefix=b"", log="", shown=True, has_stdin=False
            )
        self.preloader = Preloader(
            config, helpers.env, first, self._start_fork_server, lambda text: publish(Notice(text)), tasks
        )

    async def prepare(self) -> None:
        """Before each attempt: until its ranks can be started, with the code as it is now."""
        await self.preloader.prepare()
        if self._import_output:
            self._import_output.drain()

    def spawn_rank(self, child: Child, env: dict[str, str], fds: dict[int, int]) -> None:
        """`fds` are {its number: ours}."""
        program = with_local_rank(self._program, self._local_rank_flag, int(env.get("LOCAL_RANK", 0)))
        argv = [program.python, BOOT, "runner", *program.words] if program.is_python else program.words
        if self.preloader.choice.learns:
            env = {**env, channel.LEARNING_VARIABLE: _LEARNING}
        server = self.preloader.server
        self._spawn(server.channel if server else self._guardian, child, argv, env, fds)

    def spawn_program(self, child: Child, argv: list[str], env: dict[str, str], fds: dict[int, int]) -> None:
        """One of our own, which ends with the next sweep at the latest."""
        self._spawn(self._guardian, child, argv, env, fds)

    def own_shared_memory(self, prefixes: list[str]) -> None:
        self._helpers.shm_prefixes = prefixes
        self._send(self._guardian, {"do": "own-shm", "prefixes": prefixes})

    async def count_processes(self) -> None:
        """Off Linux the guardian must see the ranks' children before they become orphans."""
        if not system.IS_LINUX:
            await self._ask("count", "counted")

    def signal_leftovers(self, signum: int, except_groups: Collection[int]) -> None:
        request = {"do": "await-leftovers", "signal": signum, "except_groups": list(except_groups)}
        self._send(self._guardian, {**request, "importing": self.preloader.importing_pid})
        if not self._guardian.is_open:
            self._report_no_leftovers()

    async def sweep(self) -> list[int]:
        """Returns what would not die."""
        server = self.preloader.server
        if server and any(parent is server.channel for parent, _ in self._starting.values()):
            server.end()  # or it might start those ranks in the next attempt
            self._give_up_forking(server.channel, "the process that holds the imports did not answer")
        survivors: list[int] = (await self._ask("sweep", "swept")).get("survivors", [])
        if server:
            server.channel.drain()
        for child in self._take(self._running):
            child.exited(-signal.SIGKILL)
        return survivors

    def wake_helpers(self) -> None:
        self._helpers.signal_guardian(signal.SIGCONT)
        for server in self.preloader.servers:
            server.send_signal(signal.SIGCONT)

    def kill_helpers(self) -> None:
        """And do the guardian's work."""
        self.close()
        self._helpers.kill()
        for child in self._take(self._starting):
            child.not_started("the process that starts the ranks died")
        for child in self._take(self._running):
            child.exited(-signal.SIGKILL)
        while self._replies:
            self._replies.popitem()[1].set_result({})
        self._report_no_leftovers()

    def close(self) -> None:
        self.preloader.close()
        self._guardian.close()

    def _spawn(
        self, parent: ChildChannel, child: Child, argv: list[str], env: dict[str, str], fds: dict[int, int]
    ) -> None:
        if not parent.is_open:
            child.not_started("the process that starts the ranks died")
            return
        self._starting[tag := next(self._tags)] = parent, child
        request = {"do": "spawn", "tag": tag, "argv": argv, "env": env, "fds": list(fds), "keep": False}
        self._send(parent, request, list(fds.values()))

    async def _ask(self, request: str, answer: str) -> ChildMessage:
        if not self._guardian.is_open:
            return {}
        reply = self._replies.setdefault(answer, self._loop.create_future())
        self._send(self._guardian, {"do": request, "importing": self.preloader.importing_pid})
        return await asyncio.shield(reply)

    def _send(self, parent: ChildChannel, request: ChildMessage, fds: Collection[int] = ()) -> None:
        try:
            channel.send(parent.socket, request, list(fds))
        except BlockingIOError:  # it has read nothing for a minute, and half a request is now in its socket
            self._on_guardian_gone("the guardian or fork server on {} does not answer")
        except OSError:
            return  # its channel tells us that it has gone

    def _on_message(self, message: ChildMessage) -> None:
        event = message["event"]
        if event == "spawned" and message["tag"] in self._starting_servers:
            self._starting_servers.pop(message["tag"]).started(message.get("pid", 0))
        elif event == "spawned":
            parent, child = self._starting.pop(message["tag"])
            if "error" in message:
                child.not_started(message["error"])
            else:
                self._running[message["pid"]] = parent, child
                child.started(message["pid"])
        elif event == "exit":
            self._on_exit(message["pid"], message["code"])
        elif event == "signal":
            self.signals_seen[message["signal"]] = self._loop.time()
        elif event == "leftovers":
            self._post(Leftovers(message["commands"]))
        elif event == "alone":
            self._post(LeftoversEnded())
        elif reply := self._replies.pop(event, None):
            reply.set_result(message)

    def _on_exit(self, pid: int, status: int) -> None:
        if server := self.preloader.server:
            server.channel.drain()  # its death must be known before those that follow from it
        if pid in self._running:
            self._running.pop(pid)[1].exited(status)

    def _start_fork_server(self, preload: Preload) -> ForkServer:
        """What its imports print has been shown once."""
        tag, output = next(self._server_tags), os.open(os.devnull, os.O_WRONLY)
        return self._adopt(self._helpers.start_fork_server(preload, tag, output), tag)

    def _adopt(self, sock: socket.socket, tag: int) -> ForkServer:
        server = self._starting_servers[tag] = ForkServer(sock, self._on_message, self._on_fork_server_gone)
        return server

    def _on_fork_server_gone(self, server: ChildChannel) -> None:
        if any(parent is server for parent, _ in (*self._starting.values(), *self._running.values())):
            message = f"the fork server on {self._host} was killed, and the ranks that it had forked with it"
            hint = "Look for what killed it, such as a lack of memory. --preload none runs without one."
            self._post(ParentDied(Failure("node-lost", message, EXIT_LAUNCHER, self._host, hint=hint)))
            self._give_up_forking(server, "the process that holds the imports died")

    def _on_guardian_gone(self, message: str = "the process that guards the ranks on {} was killed") -> None:
        self._post(NodeFault(Failure("node-lost", message.format(self._host), EXIT_LAUNCHER, self._host)))
        self.kill_helpers()

    def _give_up_forking(self, server: ChildChannel, problem: str) -> None:
        self.preloader.give_up(problem)
        for child in self._take(self._starting, of=server):
            child.not_started("the process that starts the ranks died")

    def _report_no_leftovers(self) -> None:
        self._post(Leftovers([]))
        self._post(LeftoversEnded())

    @staticmethod
    def _take(children: dict[int, tuple[ChildChannel, Child]], of: ChildChannel | None = None) -> list[Child]:
        return [children.pop(key)[1] for key, (parent, _) in list(children.items()) if of in (None, parent)]
