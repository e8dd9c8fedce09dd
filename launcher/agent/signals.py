"""What the agent does with the signals that reach it."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Callable

from dlaunch.launcher.agent.delivery import unless_broadcast
from dlaunch.launcher.agent.rank import Rank
from dlaunch.launcher.agent.spawner import Spawner
from dlaunch.launcher.child import system


class Signals:
    def __init__(
        self, spawner: Spawner, ranks: Callable[[], list[Rank]], on_stop: Callable[[int], None]
    ) -> None:
        self._spawner, self._ranks = spawner, ranks
        handlers = {
            **dict.fromkeys((signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT), on_stop),
            **dict.fromkeys((signal.SIGUSR1, signal.SIGUSR2), self._pass_on),
            signal.SIGTSTP: self._suspend,
        }
        for signum, handler in handlers.items():
            if signal.getsignal(signum) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(signum, handler, signum)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, handlers)

    def _pass_on(self, signum: int) -> None:
        def deliver(needed: bool) -> None:
            for rank in self._ranks() if needed else ():
                if rank.pid and system.handles(rank.pid, signum):  # any other would die of it
                    rank.send(signum, to_group=False)

        unless_broadcast(self._spawner, signum, deliver)

    def _suspend(self, _: int) -> None:
        """Ctrl-Z. The terminal does not reach the ranks, which have sessions of their own."""
        for rank in self._ranks():
            rank.send(signal.SIGSTOP, to_group=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        for rank in self._ranks():
            rank.wake()
