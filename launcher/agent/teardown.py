"""Sees an attempt's processes to their end: signal, grace, kill, sweep."""

from __future__ import annotations

import asyncio
import contextlib
import math
import signal
from collections.abc import Callable

from dlaunch.launcher import formatting
from dlaunch.launcher.agent.child_channel import Message
from dlaunch.launcher.agent.delivery import unless_broadcast
from dlaunch.launcher.agent.rank import Rank
from dlaunch.launcher.agent.spawner import Spawner
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.output.console import Console
from dlaunch.launcher.rendezvous.messages import Halt

# A rank that has raised is on its way out. Let it print its traceback and run its exit handlers.
_OWN_EXIT = 1.5
_QUIET_WAIT = 1.0
_LAST_TERM = 1.0


class Teardown:
    def __init__(self, config: JobConfig, spawner: Spawner, console: Console, ranks: list[Rank]) -> None:
        self._config, self._spawner, self._console, self._ranks = config, spawner, console, ranks
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._deadline = math.inf
        self._killing = False
        self._signalled_groups: set[int] = set()
        self.order: Halt | None = None
        self.is_cleared = False

    def begin(self, halt: Halt) -> None:
        """A later halt moves the deadline."""
        self.order, self._deadline = halt, self._loop.time() + halt.grace
        self.notice_change()

    def signal_ranks(self, halt: Halt) -> None:
        """No rank is signalled twice."""

        def deliver(needed: bool) -> None:
            for rank in self._ranks:
                if rank.failure and rank.observer and rank.observer.finished and halt.after_failure:
                    self._loop.call_later(_OWN_EXIT, self.signal_rank, rank, halt, needed)
                else:
                    self.signal_rank(rank, halt, needed)

        self._spawner.when_counted(lambda: unless_broadcast(self._spawner, halt.signal, deliver))

    def signal_rank(self, rank: Rank, halt: Halt, needed: bool = True) -> None:
        if rank.pid and rank.is_running and not rank.told_to_stop:
            # A Python rank that saves on TERM needs its data loaders alive; a shell would not pass TERM on.
            to_group = halt.signal == signal.SIGINT or not self._config.program.is_python
            rank.told_to_stop = True
            if needed:
                rank.send(halt.signal, to_group=to_group)
            rank.wake()
            if to_group or not needed:
                self._signalled_groups.add(rank.pid)

    def kill(self) -> None:
        self._killing = True
        self.notice_change()

    def notice_change(self) -> None:
        self._changed.set()

    async def wait_for_ranks(self) -> None:
        if await self._until(lambda: not any(rank.is_running for rank in self._ranks)):
            return
        stubborn = [rank for rank in self._ranks if rank.is_running]
        for rank in stubborn:
            rank.told_to_stop = True
        if self.order and not self.order.after_failure and not self._killing:
            names, grace = (
                formatting.ranks(rank.number for rank in stubborn),
                formatting.duration(self.order.grace),
            )
            self._console.say(f"killing {names}: still running after --grace {grace}")

    async def let_leftovers_finish(self) -> None:
        """After a success: a child may still be uploading logs."""
        if self.is_cleared:
            return
        grace = self._config.rendezvous.grace
        self._deadline = self._loop.time() + grace
        commands, alone = await self._spawner.leftovers(0, ())
        if commands and not (await asyncio.wait([alone], timeout=min(grace, _QUIET_WAIT)))[0]:
            left = formatting.some([command[:60] for command in commands], limit=3)
            self._console.say(
                f"the ranks are done; waiting up to {formatting.duration(grace)} for what they left: {left}"
            )
            await self._until_done(alone)
        await self.clear(_LAST_TERM)

    async def clear(self, grace: float | None = None) -> None:
        """Ask what is left to go, and kill it after `grace`, or else at the halt's deadline."""
        if self.is_cleared:
            return
        self.is_cleared = True
        if grace is not None:
            self._deadline = self._loop.time() + grace
        if self._loop.time() < self._deadline and not self._killing:
            _, alone = await self._spawner.leftovers(signal.SIGTERM, self._signalled_groups)
            await self._until_done(alone)
        if survivors := await self._spawner.sweep():
            pids = formatting.some([str(pid) for pid in survivors])
            self._console.say(
                f"warning: SIGKILL did not end pid {pids}: stuck in a driver, or another user's"
            )

    async def _until_done(self, future: asyncio.Future[Message]) -> None:
        future.add_done_callback(lambda _: self.notice_change())
        await self._until(future.done)

    async def _until(self, condition: Callable[[], bool]) -> bool:
        """False when the deadline, which may move meanwhile, comes first."""
        while not condition():
            if (left := self._deadline - self._loop.time()) <= 0 or self._killing:
                return False
            self._changed.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), None if left == math.inf else left)
        return True
