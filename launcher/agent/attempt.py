"""One attempt on this node: start the ranks, notice their failures, stop them, leave nothing behind."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import os
import socket
from collections.abc import Callable

from dlaunch.collectives import ports
from dlaunch.collectives.pmi.protocol import segment_prefixes
from dlaunch.launcher.agent.child_channel import Message
from dlaunch.launcher.agent.error_files import ErrorFiles
from dlaunch.launcher.agent.pmi import PmiServer
from dlaunch.launcher.agent.rank import Rank
from dlaunch.launcher.agent.rank_monitor import RankMonitor
from dlaunch.launcher.agent.spawner import Spawner, SpawnError
from dlaunch.launcher.agent.teardown import Teardown
from dlaunch.launcher.agent.terminal import TerminalRelay, open_stdin
from dlaunch.launcher.child import channel
from dlaunch.launcher.config import rank_env
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.failure import classify, memory
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.output import routing
from dlaunch.launcher.output.console import STDERR, STDOUT, Console
from dlaunch.launcher.output.stream import RankStream
from dlaunch.launcher.rendezvous.messages import Assignment, Halt
from dlaunch.store import Store

# Requests in flight at once: few enough that neither side's socket fills.
_SPAWN_BATCH = 32
_INQUIRY = 0.5


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """What outlasts an attempt."""

    config: JobConfig
    host: str
    spawner: Spawner
    console: Console
    on_failure: Callable[[Failure], None]


class Attempt:
    def __init__(self, around: Surroundings, place: Assignment) -> None:
        self._around, self.place = around, place
        self._config, self._spawner, self._console = around.config, around.spawner, around.console
        self._loop = asyncio.get_running_loop()
        self.ranks: list[Rank] = []
        self.pmi: PmiServer | None = None
        self._relay: TerminalRelay | None = None
        self._teardown = Teardown(around.config, around.spawner, around.console, self.ranks)
        self._inquiry: asyncio.Task[None] | None = None
        self._one_has_left = False
        self._error_files = ErrorFiles()
        self.host, self.began = around.host, self._loop.time()
        self.oom = memory.OomWatch()
        self.halted = asyncio.Event()

    # Starting

    async def start(self, keys: Store, facts: rank_env.AttemptFacts) -> None:
        nproc, self.began = self._config.nproc, self._loop.time()
        if failure := self._master_port_failure():
            self._around.on_failure(failure)
            await self.halted.wait()
            return
        self._spawner.own_shared_memory([facts.shm_prefix, *segment_prefixes(facts.shm_prefix)])
        self.pmi = PmiServer(
            keys.prefixed(self.place.keys), facts.shm_prefix, self.place, nproc, self._on_abort
        )
        for first in range(0, nproc, _SPAWN_BATCH):
            if not self.halted.is_set():
                batch = range(first, min(nproc, first + _SPAWN_BATCH))
                await asyncio.gather(*(self._start_rank(local_rank, self.pmi, facts) for local_rank in batch))

    def _master_port_failure(self) -> Failure | None:
        port = self._config.master_port
        if not port or self.place.node_rank != 0 or not (problem := ports.obstacle(port)):
            return None
        message = (
            f"cannot use port {port} on {self.host} as MASTER_PORT: {problem}; choose another --master-port"
        )
        return Failure("startup", message, EXIT_LAUNCHER, self.host, retry=False)

    async def _start_rank(self, local_rank: int, pmi: PmiServer, facts: rank_env.AttemptFacts) -> None:
        number = self.place.first_rank + local_rank
        rank = Rank(number, self.log_path(number))
        self.ranks.append(rank)
        env = rank_env.rank_environment(self._config, self.place, facts, local_rank)
        if self._config.error_files:
            env |= self._error_files.variables(number, rank.log)
        fds = self._connect(rank, pmi.attach(local_rank))
        started = self._spawner.spawn(env, fds, functools.partial(self._on_exit, rank))
        for fd in fds.values():
            os.close(fd)
        try:
            rank.pid = await started
        except SpawnError as error:
            self._fail(rank, Failure("startup", f"could not be started: {error}", EXIT_LAUNCHER))
            return
        if rank.observer:
            rank.observer.pid = rank.pid
        if self._teardown.order:
            self._teardown.signal_rank(rank, self._teardown.order)

    def _connect(self, rank: Rank, pmi: socket.socket) -> dict[int, int]:
        """The rank's descriptors, by the numbers that it is to know them by."""
        fds = {channel.PMI_FD: pmi.detach()}
        if rank.number == 0:
            fds[0], self._relay = open_stdin(lambda: self._on_typed(rank))
        for stream in (STDOUT, STDERR):
            ours, fds[stream] = os.pipe()
            route = routing.route(self._config, self.place, rank.number - self.place.first_rank, stream)
            rank.streams.append(RankStream(self._console, ours, stream, has_stdin=0 in fds, **vars(route)))
        if self._config.program.is_python:
            control, theirs = socket.socketpair()
            dumps, fds[channel.STACK_FD] = os.pipe()
            rank.observer = RankMonitor(control, dumps, functools.partial(self._on_report, rank))
            fds[channel.CONTROL_FD] = theirs.detach()
        return fds

    def log_path(self, rank: int) -> str:
        return routing.log_path(self._config, self.place, rank)

    def _on_typed(self, rank: Rank) -> None:
        for stream in rank.streams:
            stream.prompt_was_answered()
        self._console.user_ended_line()

    # Failures

    def _on_report(self, rank: Rank, report: Message) -> None:
        if report["event"] == "finished":
            self._on_success(rank)
        else:
            self._fail(rank, classify.from_report(report, rank.last_lines()))

    def _on_abort(self, local_rank: int, code: int) -> None:
        rank = self.ranks[local_rank]
        self._fail(rank, classify.from_abort(code, rank.last_lines()))

    def _on_exit(self, rank: Rank, status: int) -> None:
        if rank.observer:
            rank.observer.drain()
        rank.status = status
        if status == 0:
            self._on_success(rank)
        elif not rank.told_to_stop:
            stack = rank.observer.crash_stack() if rank.observer else []
            self._fail(rank, classify.from_status(status, rank.last_lines(), stack))
        self._teardown.notice_change()

    def _on_success(self, rank: Rank) -> None:
        if not self._one_has_left and not rank.failure and not self.halted.is_set():
            self._one_has_left = True
            self._around.on_failure(self._of(rank, classify.left_early()))

    def _fail(self, rank: Rank, failure: Failure) -> None:
        if rank.failure is None:
            full = (rank.observer and rank.observer.full_shared_memory) or memory.full_shared_memory()
            failure = classify.with_evidence(failure, self.oom.evidence(), full)
            if rank.told_to_stop:
                failure = dataclasses.replace(failure, secondary=True, missed_peer=False)
            rank.failure = self._of(rank, failure)
            self._around.on_failure(rank.failure)

    def _of(self, rank: Rank, failure: Failure) -> Failure:
        return dataclasses.replace(failure, host=self.host, rank=rank.number, log=rank.log)

    async def _inquire(self, halt: Halt) -> None:
        async def ask(rank: Rank, observer: RankMonitor) -> None:
            handling = observer.handling if await observer.look(_INQUIRY) else None
            if handling and not rank.failure and (suspect := classify.was_handling(handling)):
                self._around.on_failure(self._of(rank, suspect))

        await asyncio.gather(
            *(ask(rank, rank.observer) for rank in self.ranks if rank.observer and rank.is_running)
        )
        self._teardown.signal_ranks(halt)

    # Ending

    def halt(self, halt: Halt) -> None:
        self.halted.set()
        self._teardown.begin(halt)
        if halt.inquire:
            self._inquiry = self._loop.create_task(self._inquire(halt))
        else:
            self._teardown.signal_ranks(halt)

    def kill(self) -> None:
        self._teardown.kill()

    async def wait_for_ranks(self) -> None:
        """After a halt, also for their children, which may be the real workers behind a shell script."""
        await self._teardown.wait_for_ranks()
        if self._relay:
            self._relay.close()
        if self.halted.is_set():
            await self._teardown.clear()
            self._close()

    async def clear(self, *, succeeded: bool) -> None:
        if succeeded:
            await self._teardown.let_leftovers_finish()
        await self._teardown.clear(self._config.rendezvous.failure_grace)
        self._close()

    def _close(self) -> None:
        for rank in self.ranks:
            rank.close()
        self._error_files.close()
        if self.pmi:
            self.pmi.close()
