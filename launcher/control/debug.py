"""Attaches this shell to the ranks of a running job that wait at a debugger's prompt, one after another."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import shutil
import signal
import sys
from collections.abc import Callable

from dlaunch.launcher.config.job import StoreChoice
from dlaunch.launcher.control import display, snapshot
from dlaunch.launcher.control.client import JobClient, connect_to, store_credentials
from dlaunch.launcher.control.lookup import ControlError, FoundJob, NoSuchJob
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.failure.views import RankView
from dlaunch.launcher.rank_names import RankNames
from dlaunch.launcher.rendezvous import queries
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.launcher.tasks import Tasks, in_thread
from dlaunch.launcher.terminal.keyboard import Keyboard
from dlaunch.launcher.terminal.messages import PromptNews, PromptOrder, Size
from dlaunch.launcher.terminal.store_link import StoreLink
from dlaunch.launcher.terminal.turns import PROMPT_MODES, PromptTurns
from dlaunch.store import StoreError

# How long to look for a prompt: at first, since the job may be starting, and after a rank has continued.
_FIRST_LOOK, _NEXT_LOOK = 3.0, 1.0
_PERIOD = 0.3
_NODES_PER_SECOND = 100  # a large job is asked less often
_GOODBYE = 2.0


def debug(found: FoundJob, rank: str, say: Callable[[str], None]) -> None:
    """`rank` is a rank's label, a role, or empty for any."""
    if found.run and (job := snapshot.of_record(found.run, found.now)).is_over:
        raise NoSuchJob(f"job {job.job_id} {display.headline(job)}; see: dlaunch status {job.job_id}")

    async def main(client: JobClient) -> None:
        await _Shell(found, client, rank, say).run()

    with connect_to(found) as client:
        asyncio.run(main(client))


class _Node:
    def __init__(self, link: StoreLink[PromptNews]) -> None:
        self.link = link

    def order(self, order: PromptOrder) -> None:
        self.link.send(order)


class _Shell:
    is_present, is_taking_secret = True, False

    def __init__(self, found: FoundJob, client: JobClient, rank: str, say: Callable[[str], None]) -> None:
        self._found, self._client, self._rank, self._say = found, client, rank, say
        self._loop = asyncio.get_running_loop()
        self._keyboard = Keyboard(0, self._on_typed, lambda: None) if os.isatty(0) else None
        self._turns = PromptTurns(self, has_keyboard=self._keyboard is not None)
        self._nodes: dict[str, _Node] = {}
        self._ranks: list[RankView] = []  # at the last look
        self._changed = asyncio.Event()
        self._tasks = Tasks(lambda error: self.say(f"warning: {error!r}"))
        self._give_up = self._loop.time() + _FIRST_LOOK
        self._has_attached = self._has_input_ended = self._is_leaving = self._is_mid_line = False

    async def run(self) -> None:
        if self._keyboard:
            self._loop.add_signal_handler(signal.SIGWINCH, self._turns.resize)
            self._loop.add_signal_handler(signal.SIGCONT, self._keyboard.update)
        else:
            self._tasks.start(self._read_commands())
        try:
            await self._serve()
        except StoreError:  # it has gone with the job
            if not self._has_attached:
                raise
        finally:
            if self._keyboard:
                self._keyboard.close()
        if self._turns.node:
            self.say("detached; the rank still waits at its prompt")
        for node in self._nodes.values():
            node.link.close()
        deadline = self._loop.time() + _GOODBYE
        while self._nodes and self._loop.time() < deadline:
            await self._wait(_GOODBYE)

    async def _serve(self) -> None:
        turns = self._turns
        while not self._is_leaving:
            is_idle = turns.is_reading or (self._has_attached and not turns.node)
            if self._has_input_ended and not turns.unsent and is_idle:
                return
            if turns.node:
                await self._wait(None)
            elif self._loop.time() < self._give_up and await self._look():
                await self._wait(max(_PERIOD, len(self._client.nodes) / _NODES_PER_SECOND))
            elif self._has_attached:
                self.say(
                    "detached; no rank waits at a prompt now" if self._client.nodes else "the job has ended"
                )
                return
            else:
                raise self._no_prompt()

    async def _wait(self, timeout: float | None) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout)
        self._changed.clear()

    async def _look(self) -> bool:
        """Links to the nodes that have a rank at a prompt. False once the job has ended."""
        client = self._client = await in_thread(lambda: self._client.refreshed(self._found))
        views = await in_thread(lambda: client.ask(list(client.nodes), Query("progress"), client.timeout))
        self._ranks = [rank for view in views.values() for rank in view.ranks]
        for view in views.values():
            is_due = any(rank.state == "debugger" and self._is_wanted(rank) for rank in view.ranks)
            if is_due and view.id not in self._nodes:
                await self._link(view.id)
        return bool(views)

    def _is_wanted(self, rank: RankView) -> bool:
        return self._rank in ("", rank.role, RankNames.of([rank]).label(rank.rank))

    async def _link(self, node_id: str) -> None:
        client, key = self._client, await in_thread(lambda: self._key_of(node_id))
        answers = await in_thread(
            lambda: queries.ask(client.store, [node_id], Query("debug"), client.timeout, {node_id: key})
        )
        for view in answers.values():
            if view.refusal:
                raise ControlError(f"job {client.job_id} gives no prompt: {view.refusal}")
            if not view.link:
                continue
            node = _Node(StoreLink(client.store, view.link, key, PromptNews, is_agent=False))
            node.order(PromptOrder("list", text=self._rank))
            self._nodes[node_id] = node
            self._tasks.start(self._follow(node_id, node))
            # The look may have taken all of its time, over a silent node or a slow store.
            self._give_up = max(self._give_up, self._loop.time() + _FIRST_LOOK)

    def _key_of(self, node_id: str) -> str:
        records = run.nodes if (run := self._found.reread().run) else ()
        secrets = (record.secret() for record in records if record.entry.view.id == node_id)
        own, shared = (
            next((secret.debug_key for secret in secrets if secret), ""),
            store_credentials(self._found),
        )
        return StoreChoice(shared.url, shared.token, debug_key=own).prompt_key

    async def _follow(self, node_id: str, node: _Node) -> None:
        def hear(news: PromptNews) -> None:
            self._turns.hear(node, news)
            self._changed.set()

        await node.link.run(hear)
        del self._nodes[node_id]
        self._turns.forget(node)
        self._changed.set()

    def _no_prompt(self) -> Exception:
        job, names = f"job {self._client.job_id}", RankNames.of(self._ranks)
        if self._ranks and not any(map(self._is_wanted, self._ranks)):
            everyone = names.describe(*(rank.rank for rank in self._ranks))
            return RequestError(f"{job} has no rank {self._rank}; it has {everyone}")
        if others := [rank.rank for rank in self._ranks if rank.state == "debugger"]:
            if any(self._is_wanted(rank) for rank in self._ranks if rank.rank in others):
                return NoSuchJob(f"{names.describe(*others)} of {job}: that debugger has streams of its own")
            return NoSuchJob(f"rank {self._rank} of {job} is at no prompt; try {names.describe(*others)}")
        return NoSuchJob(f"no rank of {job} waits at a prompt; `dlaunch stacks` shows where they are")

    # Input

    async def _read_commands(self) -> None:
        last = b"\n"
        with contextlib.suppress(OSError):
            while data := await in_thread(lambda: os.read(0, 1 << 16)):
                self._turns.type((last := data).replace(b"\r", b""))
        self._turns.type(b"" if last.endswith(b"\n") else b"\n")
        self._on_typed(None)

    def _on_typed(self, data: bytes | None) -> None:
        if data is None:
            self._has_input_ended = True
        else:
            self._turns.type(data)
        self._changed.set()

    # For the turns

    @property
    def size(self) -> Size:
        columns, rows = shutil.get_terminal_size()
        return rows, columns

    def write(self, data: bytes) -> None:
        self._is_mid_line = not data.endswith(b"\n") if data else self._is_mid_line
        try:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            self._is_leaving = True

    def say(self, text: str) -> None:
        self.write(b"\n" * self._is_mid_line)
        self._say(text)

    def turn_changed(self, news: PromptNews | None) -> None:
        self._has_attached = True
        if self._keyboard:
            self._keyboard.use(None if news else PROMPT_MODES)
        if news:
            self._is_leaving |= news.kind == "taken"
            self._give_up = math.inf if news.kind == "running" else self._loop.time() + _NEXT_LOOK

    def interrupted(self, *, again: bool) -> None:
        self._is_leaving |= again
        if not again:
            self.say("press Ctrl-C again to detach")
