"""One attempt on this node: start the ranks, notice their failures, stop them, leave nothing behind."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import math
import os
import signal
import socket
from collections.abc import Callable

from dlaunch.launcher import variables, wording
from dlaunch.launcher.child import channel
from dlaunch.launcher.config import JobConfig
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.node import symptoms
from dlaunch.launcher.node.inbox import Inbox, Message
from dlaunch.launcher.node.pmi import PmiServer, segment_prefixes
from dlaunch.launcher.node.rank import Rank
from dlaunch.launcher.node.spawner import Spawner, SpawnError
from dlaunch.launcher.node.terminal import TerminalRelay, open_stdin
from dlaunch.launcher.outcome import Failure
from dlaunch.launcher.output.console import STDERR, STDOUT, Console
from dlaunch.launcher.output.stream import RankStream
from dlaunch.launcher.rendezvous.messages import Assignment, Halt
from dlaunch.store import Store

# Requests in flight at once: few enough that neither side's socket fills.
_SPAWN_BATCH = 32
# A rank that has raised is on its way out. Let it print its traceback and run its exit handlers.
_TEARDOWN = 1.5
_QUIET_WAIT = 1.0
_LAST_TERM = 1.0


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
        self._changed = asyncio.Event()
        self.halted = asyncio.Event()
        self._halt: Halt | None = None
        self._deadline = math.inf
        self._signalled_groups: set[int] = set()
        self._cleared = False

    # Starting

    async def start(self, keys: Store, facts: variables.AttemptFacts) -> None:
        nproc = self._config.nproc
        self._spawner.own_shared_memory([facts.shm_prefix, *segment_prefixes(facts.shm_prefix)])
        self.pmi = PmiServer(
            keys.prefixed(self.place.keys), facts.shm_prefix, self.place, nproc, self._on_abort
        )
        for first in range(0, nproc, _SPAWN_BATCH):
            if self._halt is None:
                batch = range(first, min(nproc, first + _SPAWN_BATCH))
                await asyncio.gather(*(self._start_rank(local_rank, self.pmi, facts) for local_rank in batch))

    async def _start_rank(self, local_rank: int, pmi: PmiServer, facts: variables.AttemptFacts) -> None:
        number = self.place.first_rank + local_rank
        rank = Rank(number, self._log_path(number))
        self.ranks.append(rank)
        env = variables.rank_environment(self._config, self.place, facts, local_rank)
        fds = self._connect(rank, pmi.attach(local_rank))
        started = self._spawner.spawn(env, fds, functools.partial(self._on_exit, rank))
        for fd in fds.values():
            os.close(fd)
        try:
            rank.pid = await started
        except SpawnError as error:
            self._fail(rank, Failure("startup", f"could not be started: {error}", EXIT_LAUNCHER))
            return
        if self._halt:
            self._signal(rank, self._halt)
            self._changed.set()

    def _connect(self, rank: Rank, pmi: socket.socket) -> dict[int, int]:
        """The rank's descriptors, by the numbers that it is to know them by."""
        fds = {channel.PMI_FD: pmi.detach()}
        if rank.number == 0:
            fds[0], self._relay = open_stdin(lambda: self._on_typed(rank))
        size = self.place.world_size
        prefix = f"[{rank.number:>{len(str(size - 1))}}] " if size > 1 and self._config.prefix else ""
        for stream in (STDOUT, STDERR):
            ours, fds[stream] = os.pipe()
            rank.streams.append(
                RankStream(
                    self._console,
                    ours,
                    stream,
                    prefix=prefix.encode(),
                    log=rank.log,
                    shown=True,
                    has_stdin=0 in fds,
                )
            )
        if self._config.program.is_python:
            control, theirs = socket.socketpair()
            rank.control = Inbox(control, functools.partial(self._on_report, rank))
            fds[channel.CONTROL_FD] = theirs.detach()
        return fds

    def _log_path(self, rank: int) -> str:
        if not self._config.log_dir:
            return ""
        run = f"{self._config.job_id}-{self.place.run}"
        return os.path.join(self._config.log_dir, run, f"attempt-{self.place.attempt}", f"rank-{rank}.log")

    def _on_typed(self, rank: Rank) -> None:
        for stream in rank.streams:
            stream.prompt_was_answered()
        self._console.user_ended_line()

    # Failures

    def _on_report(self, rank: Rank, report: Message) -> None:
        self._fail(rank, symptoms.from_report(report, rank.last_lines()))

    def _on_abort(self, local_rank: int, code: int) -> None:
        rank = self.ranks[local_rank]
        self._fail(rank, symptoms.from_abort(code, rank.last_lines()))

    def _on_exit(self, rank: Rank, status: int) -> None:
        if rank.control:
            rank.control.drain()
        rank.status = status
        if status and not rank.told_to_stop:
            self._fail(rank, symptoms.from_status(status, rank.last_lines()))
        self._changed.set()

    def _fail(self, rank: Rank, failure: Failure) -> None:
        if rank.failure is None:
            secondary = failure.secondary or rank.told_to_stop
            rank.failure = dataclasses.replace(
                failure, host=self._around.host, rank=rank.number, log=rank.log, secondary=secondary
            )
            self._around.on_failure(rank.failure)

    # Stopping

    def halt(self, halt: Halt) -> None:
        """A later halt moves the deadline, but no rank is signalled twice."""
        self._halt, self._deadline = halt, self._loop.time() + halt.grace
        self.halted.set()
        self._changed.set()
        for rank in self.ranks:
            if rank.failure and halt.after_failure:
                self._loop.call_later(_TEARDOWN, self._signal, rank, halt)
            else:
                self._signal(rank, halt)

    def kill(self) -> None:
        self._deadline = -math.inf
        self._changed.set()

    def _signal(self, rank: Rank, halt: Halt) -> None:
        if rank.pid and rank.is_running and not rank.told_to_stop:
            # A Python rank that saves on TERM needs its data loaders alive; a shell would not pass TERM on.
            to_group = halt.signal == signal.SIGINT or not self._config.program.is_python
            rank.ask_to_stop(halt.signal, to_group=to_group)
            if to_group:
                self._signalled_groups.add(rank.pid)

    async def wait_for_ranks(self) -> None:
        if not await self._until(lambda: not any(rank.is_running for rank in self.ranks)):
            stubborn = [rank for rank in self.ranks if rank.is_running]
            if self._halt and not self._halt.after_failure and self._deadline > -math.inf:
                names = wording.ranks(rank.number for rank in stubborn)
                self._console.say(
                    f"killing {names}: still running after --grace {wording.duration(self._halt.grace)}"
                )
            for rank in stubborn:
                rank.told_to_stop = True
        if self._relay:
            self._relay.close()
        if self._halt:
            await self.clear(self._halt.signal if self._halt.signal == signal.SIGINT else signal.SIGTERM)

    async def let_leftovers_finish(self) -> None:
        """After a success: a child may still be uploading logs."""
        if self._cleared:
            return
        grace = self._config.rules.grace
        self._deadline = self._loop.time() + grace
        commands, alone = await self._spawner.leftovers(0, ())
        if commands and not (await asyncio.wait([alone], timeout=min(grace, _QUIET_WAIT)))[0]:
            left = wording.some([command[:60] for command in commands], limit=3)
            self._console.say(
                f"the ranks are done; waiting up to {wording.duration(grace)} for what they left: {left}"
            )
            await self._until_done(alone)
        await self.clear(signal.SIGTERM, _LAST_TERM)

    async def clear(self, signum: int = signal.SIGTERM, grace: float | None = None) -> None:
        """Ask what is left to go, kill it at the deadline, and close everything."""
        if self._cleared:
            return
        self._cleared = True
        if grace is not None and self._deadline > -math.inf:
            self._deadline = self._loop.time() + grace
        if self._loop.time() < self._deadline:
            _, alone = await self._spawner.leftovers(signum, self._signalled_groups)
            await self._until_done(alone)
        if survivors := await self._spawner.sweep():
            pids = wording.some([str(pid) for pid in survivors])
            self._console.say(
                f"warning: SIGKILL did not end pid {pids}: stuck in a driver, or another user's"
            )
        for rank in self.ranks:
            rank.close()
        if self.pmi:
            self.pmi.close()

    async def _until_done(self, future: asyncio.Future[Message]) -> None:
        future.add_done_callback(lambda _: self._changed.set())
        await self._until(future.done)

    async def _until(self, condition: Callable[[], bool]) -> bool:
        """False when the deadline, which may move meanwhile, comes first."""
        while not condition():
            if (left := self._deadline - self._loop.time()) <= 0:
                return False
            self._changed.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), None if left == math.inf else left)
        return True
