"""The agent's side of the guardian and the fork server: start ranks, hear of their ends, clear up."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
from collections.abc import Callable, Collection

from dlaunch.launcher.agent.child_channel import ChildChannel, Message
from dlaunch.launcher.agent.helpers import BOOT, FORK_SERVER_TAG, HelperProcesses
from dlaunch.launcher.child import channel, system
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.config.rank_env import NODE_MARK
from dlaunch.launcher.output.console import STDERR, Console
from dlaunch.launcher.output.stream import RankStream


class SpawnError(Exception):
    pass


class Spawner:
    def __init__(
        self, config: JobConfig, helpers: HelperProcesses, console: Console, on_lost: Callable[[], None]
    ) -> None:
        self._program, self._helpers, self._on_lost = config.program, helpers, on_lost
        self._loop = asyncio.get_running_loop()
        self._guardian = ChildChannel(helpers.guardian, self._on_message, self._on_guardian_gone)
        self._fork_server: ChildChannel | None = None
        self._tags = itertools.count()
        self._starting: dict[int, tuple[ChildChannel, asyncio.Future[int], Callable[[int], None]]] = {}
        self._on_exit: dict[int, Callable[[int], None]] = {}
        self._replies: dict[str, asyncio.Future[Message]] = {}
        self._shm_prefixes: list[str] = []
        self.signals_seen: dict[int, float] = {}  # when the guardian last got each
        self.ready = asyncio.Event()
        self.preloaded: list[str] = []
        self.preload_problem = ""
        if helpers.fork_server:
            self._fork_server = ChildChannel(helpers.fork_server, self._on_message, self._on_fork_server_gone)
            self._import_output = RankStream(
                console, helpers.fork_server_output, STDERR, prefix=b"", log="", shown=True, has_stdin=False
            )
        else:
            self.ready.set()

    def spawn(
        self, env: dict[str, str], fds: dict[int, int], on_exit: Callable[[int], None]
    ) -> asyncio.Future[int]:
        """Start a rank with `fds` as {its number: ours}. The result is its pid; `on_exit` gets its status."""
        program = self._program
        argv = [program.python, BOOT, "runner", *program.words] if program.is_python else program.words
        return self._ask(self._fork_server or self._guardian, argv, env, fds, on_exit)

    def spawn_helper(
        self, argv: list[str], env: dict[str, str], fds: dict[int, int], on_exit: Callable[[int], None]
    ) -> asyncio.Future[int]:
        """The same for a program of our own, which ends with the next sweep at the latest."""
        return self._ask(self._guardian, argv, env, fds, on_exit)

    def _ask(
        self,
        parent: ChildChannel,
        argv: list[str],
        env: dict[str, str],
        fds: dict[int, int],
        on_exit: Callable[[int], None],
    ) -> asyncio.Future[int]:
        tag = next(self._tags)
        started: asyncio.Future[int] = self._loop.create_future()
        self._starting[tag] = (parent, started, on_exit)
        request = {"do": "spawn", "tag": tag, "argv": argv, "env": env, "fds": list(fds), "keep": False}
        try:
            channel.send(parent.socket, request, list(fds.values()))
        except OSError:
            self._fail_spawns(parent)
        return started

    def own_shared_memory(self, prefixes: list[str]) -> None:
        self._shm_prefixes = prefixes
        self._send({"do": "own-shm", "prefixes": prefixes})

    def when_counted(self, then: Callable[[], None]) -> None:
        """Off Linux the guardian must see the ranks' children before they become orphans."""
        if system.IS_LINUX:
            then()
        else:
            self._expect("counted").add_done_callback(lambda _: then())
            self._send({"do": "count"})

    async def leftovers(
        self, signum: int, except_groups: Collection[int]
    ) -> tuple[list[str], asyncio.Future[Message]]:
        """Signal what the ranks left running. Returns its commands, and a future for its end."""
        listed, alone = self._expect("leftovers"), self._expect("alone")
        self._send({"do": "await-leftovers", "signal": signum, "except_groups": list(except_groups)})
        return (await listed).get("commands", []), alone

    async def sweep(self) -> list[int]:
        """Kill all but the fork server, and remove the shared memory. Returns what would not die."""
        swept = self._expect("swept")
        self._send({"do": "sweep"})
        return list((await swept).get("survivors", []))

    def close(self) -> None:
        if self._fork_server:
            self._fork_server.close()
        self._guardian.close()
        self._helpers.close()

    def _expect(self, event: str) -> asyncio.Future[Message]:
        reply = self._replies[event] = self._loop.create_future()
        if not self._guardian.is_open:
            reply.set_result({})
        return reply

    def _send(self, request: Message) -> None:
        with contextlib.suppress(OSError):  # its inbox tells us that it has gone
            channel.send(self._guardian.socket, request)

    def _on_message(self, message: Message) -> None:
        event = message["event"]
        if event == "spawned" and message["tag"] != FORK_SERVER_TAG:
            _, started, on_exit = self._starting.pop(message["tag"])
            if "error" in message:
                started.set_exception(SpawnError(message["error"]))
            else:
                self._on_exit[message["pid"]] = on_exit
                started.set_result(message["pid"])
        elif event == "exit" and message["pid"] in self._on_exit:
            self._on_exit.pop(message["pid"])(message["code"])
        elif event == "signal":
            self.signals_seen[message["signal"]] = self._loop.time()
        elif event == "ready":
            self._import_output.drain()
            self.preloaded, self.preload_problem = message["modules"], message["problem"]
            if not self.preloaded:
                self._give_up_forking(message["problem"])
            self.ready.set()
        elif (reply := self._replies.pop(event, None)) and not reply.done():
            reply.set_result(message)

    def _give_up_forking(self, problem: str) -> None:
        if self._fork_server:
            self._fork_server.close()
            self._fail_spawns(self._fork_server)
            self._fork_server, self.preloaded, self.preload_problem = None, [], problem

    def _on_fork_server_gone(self) -> None:
        self._give_up_forking("the process that holds the imports died")
        self.ready.set()

    def _fail_spawns(self, parent: ChildChannel) -> None:
        for tag, (asked, started, _) in list(self._starting.items()):
            if asked is parent:
                del self._starting[tag]
                started.set_exception(SpawnError("the process that starts the ranks died"))

    def _on_guardian_gone(self) -> None:
        """Do its work. On Linux its own children have died with it."""
        self._on_lost()
        _kill_marked(self._helpers.node_id)
        system.remove_shared_memory(self._shm_prefixes)
        self._fail_spawns(self._guardian)
        while self._on_exit:
            self._on_exit.popitem()[1](-9)
        for reply in self._replies.values():
            if not reply.done():
                reply.set_result({})


def _kill_marked(node_id: str) -> None:
    import psutil

    killed = {os.getpid()}
    while marked := [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(NODE_MARK) == node_id and process.pid not in killed
    ]:
        for process in marked:
            killed.add(process.pid)
            with contextlib.suppress(psutil.Error):
                process.kill()
