"""What the agent does with the signals that reach it."""

from __future__ import annotations

import asyncio
import math
import os
import signal
from collections.abc import Callable, Collection, Mapping

from dlaunch.launcher.agent.attempt import AgentServices
from dlaunch.launcher.agent.interface import Signalled
from dlaunch.launcher.agent.ranks.rank import Rank
from dlaunch.launcher.child import system
from dlaunch.launcher.tasks import Tasks
from dlaunch.launcher.terminal.messages import FromNode

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_SCHEDULERS_TURN = 0.3
_SAME_SIGNAL = 1.0


def handle_signals(
    stop: Callable[[int], None], pass_on: Callable[[int], None], suspend: Callable[[int], None]
) -> None:
    """Those that were held until now arrive at once. One that is ignored, as under nohup, stays so."""
    handlers: Mapping[int, Callable[[int], None]] = {
        **dict.fromkeys(STOP_SIGNALS, stop),
        **dict.fromkeys((signal.SIGUSR1, signal.SIGUSR2), pass_on),
        signal.SIGTSTP: suspend,
    }
    for signum, handler in handlers.items():
        if signal.getsignal(signum) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(signum, handler, signum)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, handlers)


class Signals:
    def __init__(self, services: AgentServices, ranks: Callable[[], Collection[Rank]], tasks: Tasks) -> None:
        self._services, self._ranks = services, ranks
        handle_signals(
            lambda signum: services.post(Signalled(signum, services.host)),
            lambda signum: tasks.start(self._pass_on(signum)),
            self._suspend,
        )

    async def ranks_lack(self, signum: int) -> bool:
        """Each rank is to get each signal once, and a scheduler may signal our descendants too, while `kill`
        does not. The guardian is such a descendant: if it got the signal, so did the ranks."""
        if not self._services.config.signals_reach_ranks:
            return True
        await asyncio.sleep(_SCHEDULERS_TURN)
        seen = self._services.spawner.signals_seen.pop(signum, -math.inf)
        return asyncio.get_running_loop().time() - seen > _SCHEDULERS_TURN + _SAME_SIGNAL

    async def _pass_on(self, signum: int) -> None:
        for rank in self._ranks() if await self.ranks_lack(signum) else ():
            if rank.is_running and system.handles(rank.pid, signum):  # any other would die of it
                rank.send(signum, to_group=False)

    def pass_on_resize(self) -> None:
        for rank in self._ranks():
            rank.send(signal.SIGWINCH, to_group=True)

    def _suspend(self, _: int) -> None:
        """Ctrl-Z. The terminal does not reach the ranks, which are in other sessions."""
        self._services.terminals.link.send(FromNode("suspend"))
        for rank in self._ranks():
            rank.send(signal.SIGSTOP, to_group=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        for rank in self._ranks():
            rank.send(signal.SIGCONT, to_group=True)
