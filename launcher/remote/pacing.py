"""Logs in to the hosts as fast as their sshd allows, and again where it drops a login.

By default sshd drops connections at random once 10 have yet to authenticate (MaxStartups). Logins that share
a jump host therefore take turns. All others start at once.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
from collections import defaultdict

from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.remote import login
from dlaunch.launcher.remote.connection import RemoteNode
from dlaunch.launcher.remote.protocol import NodeRequest
from dlaunch.launcher.tasks import first_of, in_thread
from dlaunch.store.retry import backoff

AT_ONCE = 8
# A login that has not answered by then is past the jump host, and waits for its own.
_LONGEST_TURN = 5.0
_MOST_TRIES = 10
_MOST_SECONDS = 25.0  # in logins that were dropped; a host that is down takes a whole ConnectTimeout for each
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 4.0
_UNKNOWN = ""


class Logins:
    def __init__(self, shell: login.RemoteShell, hosts: int) -> None:
        self.shell = shell
        self._asks_ssh = hosts > AT_ONCE
        self._questions = asyncio.Semaphore(AT_ONCE)
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(AT_ONCE))
        self._has_seen_drop = False

    async def run(self, node: RemoteNode, request: NodeRequest) -> Failure | None:
        """As `node.run`."""
        if node.is_local:
            return await node.run(self.shell, request)
        first_hop, loop = await self._first_hop(node), asyncio.get_running_loop()
        pauses, spent, tries = backoff(_FIRST_PAUSE, _LONGEST_PAUSE), 0.0, itertools.count(1)
        while True:
            is_paced = first_hop != _UNKNOWN or self._has_seen_drop
            async with self._turns[first_hop] if is_paced else contextlib.nullcontext():
                shell, began = self.shell, loop.time()
                running = asyncio.ensure_future(node.run(shell, request))
                await first_of(asyncio.wait([running], timeout=_LONGEST_TURN), node.answered.wait())
            failure = await running
            if failure is None or node.answered.is_set() or node.is_hung_up:
                return failure
            if login.is_old_client(node.login_words) and shell != shell.for_old_client():
                self.shell = shell.for_old_client()
                continue
            if not login.was_dropped(node.login_words):
                return failure
            self._has_seen_drop, spent = True, spent + loop.time() - began
            if (count := next(tries)) >= _MOST_TRIES or (count > 1 and spent >= _MOST_SECONDS):
                return dataclasses.replace(failure, message=f"{failure.message}, {count} times")
            await first_of(asyncio.sleep(next(pauses)), node.hung_up.wait())

    async def _first_hop(self, node: RemoteNode) -> str:
        async with self._questions:
            if not self._asks_ssh or node.is_hung_up:
                return _UNKNOWN
            first_hop = await in_thread(lambda: self.shell.first_hop(node.host))
            self._asks_ssh &= first_hop != _UNKNOWN  # a command that cannot say is not asked for every host
            return first_hop
