"""The agent's side of the guardian and the fork server: start processes, hear of their ends, clear up."""

from __future__ import annotations

import asyncio
import functools
import itertools
import json
import os
import signal
import socket
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Protocol

from dlaunch.launcher.agent.interface import Input, Leftovers, LeftoversEnded, NodeFault
from dlaunch.launcher.agent.processes.fork_server import ForkServer
from dlaunch.launcher.agent.processes.guardian_process import BOOT
from dlaunch.launcher.agent.processes.helpers import FIRST_FORK_SERVER_TAG, RANK_VARIABLES, HelperProcesses
from dlaunch.launcher.agent.processes.preloader import Preloader
from dlaunch.launcher.agent.supervision.supervisor_messages import ParentDied
from dlaunch.launcher.child import channel, system
from dlaunch.launcher.child.hooks import jax_cluster
from dlaunch.launcher.child_channel import ChildChannel, ChildMessage
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.config.preload import LEARNING_RULES, Preload
from dlaunch.launcher.config.program import Program
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.events import Notice
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.output.console import STDERR, Console
from dlaunch.launcher.output.stream import RankStream
from dlaunch.launcher.tasks import Tasks

if TYPE_CHECKING:
    from dlaunch.launcher.binding.plan import RankBinding

# What dlaunch itself sets in a rank is not a change of the script's.
_LEARNING = json.dumps({**LEARNING_RULES, "rank_variables": [*RANK_VARIABLES, *jax_cluster.RANK_VARIABLES]})


_Owner = tuple[str, int | None]  # of fork servers: a role, or one of a world's several programs


def _owner(config: JobConfig) -> _Owner:
    return config.role_name, config.appnum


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
        self._helpers, self._console, self._post, self._tasks = helpers, console, post, tasks
        self._say: Callable[[str], None] = lambda text: publish(Notice(text))
        self._loop, self._host = asyncio.get_running_loop(), os.uname().nodename
        self._guardian = ChildChannel(helpers.guardian.dup(), self._on_message, self._on_guardian_gone)
        self._starting_servers: dict[int, ForkServer] = {}  # by tag
        self._server_tags = itertools.count(FIRST_FORK_SERVER_TAG - 1, -1)
        self._tags = itertools.count()
        self._starting: dict[int, tuple[ChildChannel, Child]] = {}  # by tag, with the parent
        self._running: dict[int, tuple[ChildChannel, Child]] = {}  # by pid
        self._replies: dict[str, asyncio.Future[ChildMessage]] = {}
        self.signals_seen: dict[int, float] = {}  # when the guardian last got each
        self._import_outputs: dict[_Owner, RankStream] = {}
        self._preloaders: dict[_Owner, Preloader] = {}
        first = None
        if helpers.fork_server:
            first = self._adopt(helpers.fork_server, FIRST_FORK_SERVER_TAG)
            self._show_imports(config, helpers.fork_server_output)
        if not (config.roles or config.programs):  # theirs begin once they are known to run here
            self._add_preloader(config, first)

    def preloader_of(self, config: JobConfig) -> Preloader:
        """`config` is a rank's. Each role or program has fork servers with its interpreter and variables."""
        return self._preloaders.get(_owner(config)) or self._add_preloader(config, None)

    def _add_preloader(self, config: JobConfig, first: ForkServer | None) -> Preloader:
        env, start = (
            {**self._helpers.env, **config.role_env},
            functools.partial(self._start_fork_server, config),
        )
        self._preloaders[_owner(config)] = Preloader(config, env, first, start, self._say, self._tasks)
        return self._preloaders[_owner(config)]

    def _show_imports(self, config: JobConfig, output: int) -> None:
        self._import_outputs[_owner(config)] = RankStream(
            self._console, output, STDERR, prefix=b"", log="", shown=True, has_stdin=False
        )

    @property
    def _servers(self) -> list[ForkServer]:
        """Those that this attempt's ranks are forked from."""
        return [preloader.server for preloader in self._preloaders.values() if preloader.server]

    @property
    def _importing(self) -> list[int]:
        return [preloader.importing_pid for preloader in self._preloaders.values()]

    async def prepare(self, *configs: JobConfig) -> None:
        """Before each attempt: until its ranks can be started, with the code as it is now."""
        for config in configs:
            self.preloader_of(config)
        for preloader in list(self._preloaders.values()):
            preloader.begin_preparing()
        for preloader in list(self._preloaders.values()):
            await preloader.prepared.wait()
        for output in self._import_outputs.values():
            output.drain()

    def spawn_rank(
        self,
        child: Child,
        config: JobConfig,
        program: Program,
        env: dict[str, str],
        fds: dict[int, int],
        binding: RankBinding | None,
    ) -> None:
        """`config` is its own, and `fds` are {its number: ours}."""
        runner = [program.python, *program.python_options, BOOT, "runner"] if program.is_python else []
        argv = [*runner, *program.words]
        preloader = self.preloader_of(config) if config.preload.modules or config.preload.learns else None
        if preloader and preloader.choice.learns:
            env = {**env, channel.LEARNING_VARIABLE: _LEARNING}
        where = {"cpus": binding.cpus, "memory_node": binding.memory_node} if binding else {}
        if preloader and (server := preloader.server):
            self._spawn(server.channel, child, argv, env, fds, **where)
        else:
            self._spawn(self._guardian, child, argv, config.role_env | env, fds, cwd=program.cwd, **where)

    def spawn_program(self, child: Child, argv: list[str], env: dict[str, str], fds: dict[int, int]) -> None:
        """One of our own, which ends with the next sweep at the latest."""
        self._spawn(self._guardian, child, argv, env, fds)

    def own_shared_memory(self, prefixes: list[str]) -> None:
        self._helpers.shm_prefixes += prefixes
        self._send(self._guardian, {"do": "own-shm", "prefixes": prefixes})

    async def count_processes(self) -> None:
        """Off Linux the guardian must see the ranks' children before they become orphans."""
        if not system.IS_LINUX:
            await self._ask("count", "counted")

    def signal_leftovers(self, signum: int, except_groups: Collection[int]) -> None:
        request = {"do": "await-leftovers", "signal": signum, "except_groups": list(except_groups)}
        self._send(self._guardian, {**request, "importing": self._importing})
        if not self._guardian.is_open:
            self._report_no_leftovers()

    async def sweep(self) -> list[int]:
        """Returns what would not die."""
        for server in (servers := self._servers):
            if any(parent is server.channel for parent, _ in self._starting.values()):
                server.end()  # or it might start those ranks in the next attempt
                self._give_up_forking(server.channel, "the process that holds the imports did not answer")
        survivors: list[int] = (await self._ask("sweep", "swept")).get("survivors", [])
        self._helpers.shm_prefixes = []
        for server in servers:
            server.channel.drain()
        for child in self._take(self._running):
            child.exited(-signal.SIGKILL)
        return survivors

    def wake_helpers(self) -> None:
        self._helpers.signal_guardian(signal.SIGCONT)
        for server in (server for preloader in self._preloaders.values() for server in preloader.servers):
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
        for preloader in self._preloaders.values():
            preloader.close()
        self._guardian.close()

    def _spawn(
        self,
        parent: ChildChannel,
        child: Child,
        argv: list[str],
        env: dict[str, str],
        fds: dict[int, int],
        **where: object,
    ) -> None:
        if not parent.is_open:
            child.not_started("the process that starts the ranks died")
            return
        self._starting[tag := next(self._tags)] = parent, child
        request = {"do": "spawn", "tag": tag, "argv": argv, "env": env, "fds": list(fds), "keep": False}
        self._send(parent, {**request, **where}, list(fds.values()))

    async def _ask(self, request: str, answer: str) -> ChildMessage:
        if not self._guardian.is_open:
            return {}
        reply = self._replies.setdefault(answer, self._loop.create_future())
        self._send(self._guardian, {"do": request, "importing": self._importing})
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
        for server in self._servers:
            server.channel.drain()  # its death must be known before those that follow from it
        if pid in self._running:
            self._running.pop(pid)[1].exited(status)

    def _start_fork_server(self, config: JobConfig, preload: Preload) -> ForkServer:
        """What its imports print is shown once."""
        if (config.spec or config.appnum is not None) and _owner(config) not in self._import_outputs:
            ours, output = os.pipe()
            self._show_imports(config, ours)
        else:
            output = os.open(os.devnull, os.O_WRONLY)
        tag = next(self._server_tags)
        return self._adopt(self._helpers.start_fork_server(config, preload, tag, output), tag)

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
        for preloader in self._preloaders.values():
            if any(each.channel is server for each in preloader.servers):
                preloader.give_up(problem)
        for child in self._take(self._starting, of=server):
            child.not_started("the process that starts the ranks died")

    def _report_no_leftovers(self) -> None:
        self._post(Leftovers([]))
        self._post(LeftoversEnded())

    @staticmethod
    def _take(children: dict[int, tuple[ChildChannel, Child]], of: ChildChannel | None = None) -> list[Child]:
        return [children.pop(key)[1] for key, (parent, _) in list(children.items()) if of in (None, parent)]
