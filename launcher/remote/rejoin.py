"""Logs in again to a host whose node was lost, until a new node there is ready to join."""

from __future__ import annotations

import asyncio
import dataclasses
from collections import Counter
from collections.abc import Callable

from dlaunch.launcher import formatting
from dlaunch.launcher.config.hostfile import Host
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.remote import login
from dlaunch.launcher.remote.connection import RemoteNode
from dlaunch.launcher.remote.pacing import Logins
from dlaunch.launcher.remote.protocol import NodeRequest
from dlaunch.launcher.tasks import first_of
from dlaunch.store.retry import backoff

_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 8.0
# Of a host that runs no ranks in between. Any other loss spends one of the job's restarts.
_MOST_IDLE_LOSSES = 5


class Rejoiner:
    def __init__(self, logins: Logins, patience: float, say: Callable[[str], None]) -> None:
        self._logins, self._patience, self._say = logins, patience, say
        self._idle_losses: Counter[Host] = Counter()
        self._closed = asyncio.Event()
        self.pending: list[RemoteNode] = []  # not yet ready

    def will_try(self, lost: RemoteNode, failure: Failure) -> bool:
        """Asked once for each loss. A node that was told to stop is meant to stay away."""
        self._idle_losses[lost.host] = self._idle_losses[lost.host] + 1 if lost.attempt < 0 else 0
        is_lost = failure.kind == "node-lost" and self._idle_losses[lost.host] < _MOST_IDLE_LOSSES
        return is_lost and not self._closed.is_set()

    async def run(self, lost: RemoteNode, request: NodeRequest) -> tuple[RemoteNode, Failure | None] | None:
        """The node that was admitted in its place, once that has ended too. None if the host stays away."""
        loop, host = asyncio.get_running_loop(), lost.host.login
        deadline, patience = loop.time() + self._patience, formatting.duration(self._patience)
        last: Failure | None = None
        for number, pause in enumerate(backoff(_FIRST_PAUSE, _LONGEST_PAUSE)):
            await first_of(asyncio.sleep(min(pause, deadline - loop.time())), self._closed.wait())
            if self._closed.is_set() or loop.time() >= deadline:
                break
            if number == 0:
                self._say(f"logging in to {host} again, for up to --join-timeout {patience}")
            self.pending.append(node := lost.successor())
            timer = loop.call_at(deadline, self._give_up, node)
            failure = await self._logins.run(node, dataclasses.replace(request, node_id=node.id, stdin=-1))
            timer.cancel()
            if node not in self.pending:
                return node, failure
            self.pending.remove(node)
            last = failure or last
            # Anything else may pass: a host that is starting up lacks its name, its mounts or its GPUs.
            if login.was_refused(node.login_words):
                break
        if not self._closed.is_set():
            why = [last.message, *last.detail.splitlines(), last.hint] if last else []
            self._say("\n  ".join(filter(None, [f"warning: {host} has not come back; giving it up", *why])))
        return None

    def admit(self, node: RemoteNode) -> bool:
        """It is ready. False unless it is a successor, and still wanted."""
        if node not in self.pending or node.is_hung_up:
            return False
        self.pending.remove(node)
        return True

    def close(self) -> None:
        self._closed.set()
        for node in self.pending:
            node.hang_up()

    def _give_up(self, node: RemoteNode) -> None:
        if node in self.pending:
            node.hang_up()
