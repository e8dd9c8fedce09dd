"""Gives each attempt a fork server that has learned the ranks' imports, and is not stale.

Invariants:
- A server that has ranks imports nothing. While they run, a standby learns, and takes over between attempts.
- No rank is forked from a server that holds a left-out import, or a file that has changed.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Mapping

from dlaunch.launcher import codec, formatting
from dlaunch.launcher.agent.processes.fork_server import ForkServer
from dlaunch.launcher.agent.processes.import_history import ImportHistory
from dlaunch.launcher.child import files
from dlaunch.launcher.child_channel import ChildMessage
from dlaunch.launcher.config import preload
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.config.preload import Preload
from dlaunch.launcher.tasks import Tasks, in_thread
from dlaunch.store.retry import BlockingCall

_CACHE_PATIENCE = 1.0
_STANDBY_DELAY = 1.0  # a job that ends at once needs none
_MOST_SPOILED = 3  # each costs all the imports again


class Preloader:
    def __init__(
        self,
        config: JobConfig,
        env: Mapping[str, str],
        first: ForkServer | None,
        start: Callable[[Preload], ForkServer],
        say: Callable[[str], None],
        tasks: Tasks,
    ) -> None:
        self._config, self._env, self._start, self._say, self._tasks = config, env, start, say, tasks
        self.choice = self._sound_choice = config.preload  # the second lacks what has proved unsafe
        self.problem = ""  # why it does
        self.program = config.program
        self._current = first
        self._standby: ForkServer | None = None
        self._history: ImportHistory | None = None
        self._has_given_up = self._is_learning = False
        self._is_preparing = True
        self.prepared = asyncio.Event()
        self._spoiled = 0
        self._unsaved = False
        self._saving: BlockingCall[None] | None = None
        self._warned: set[str] = set()
        tasks.start(self._prepare(is_first=True))

    @property
    def server(self) -> ForkServer | None:
        """The one to fork this attempt's ranks from."""
        return self._current if self._current and self._current.is_alive else None

    @property
    def servers(self) -> list[ForkServer]:
        return [server for server in (self._current, self._standby) if server]

    @property
    def importing_pid(self) -> int:
        """Of a server that may be in the middle of an import, and so has no ranks; or 0."""
        server = self._standby or (self._current if self._is_preparing else None)
        return server.pid if server else 0

    @property
    def packages(self) -> list[str]:
        server = self.server
        return preload.packages_of(server.preloaded or list(server.learned)) if server else []

    def begin_preparing(self) -> None:
        """Before each attempt; then wait for `prepared`. The work goes on if the attempt is called off."""
        if not self._is_preparing and not self._has_given_up:
            self._is_preparing = True
            self.prepared.clear()
            self._tasks.start(self._prepare(is_first=False))

    def hear(self, report: ChildMessage) -> None:
        """From a rank."""
        if not (history := self._history):
            return
        name = report["name"]
        if report["event"] == "mislearned":
            self._leave_out(history, name, f"the script had changed {report['changed']} by then", [])
            if not report["afresh"] and name not in self._warned:
                self._warned.add(name)
                self._say(
                    f"warning: {name} was preloaded, as in an earlier run, but this time the script changed "
                    f"{report['changed']} before importing it, which may have no effect. "
                    "Later attempts and launches will not preload it"
                )
        elif not history.add(name, report["changes"], report["stamps"], report["sources"]):
            return
        self._save()
        self._learn_in_background()

    def give_up(self, problem: str) -> None:
        """All later ranks are fresh processes."""
        self._has_given_up, self.problem = True, problem
        if self._current:
            self._current.close()
        self._drop_standby()
        self.prepared.set()

    def close(self) -> None:
        self.give_up(self.problem)
        if self._saving and self._saving.wait(_CACHE_PATIENCE) and self._unsaved:
            self._write().wait(_CACHE_PATIENCE)
        self._saving = None

    # Between attempts

    async def _prepare(self, *, is_first: bool) -> None:
        try:
            await self._refresh_history()
            if is_first or await self._must_start_anew():
                await self._load_now()
            if (server := self.server) and server.learned:
                self._tell(f"preloading what ranks imported before: {formatting.some(list(server.learned))}")
        finally:
            self._is_preparing = False
            self.prepared.set()
        self._learn_in_background()

    async def _refresh_history(self) -> None:
        if not self.choice.learns:
            return
        program, known = self._config.program, self._history
        stamps = dict(known.stamps) if known else {}
        history, changed = await in_thread(
            lambda: (ImportHistory.begin(program, self._config.snapshot_folder), files.first_changed(stamps))
        )
        if known and known.key == history.key and not changed:
            return
        with contextlib.suppress(asyncio.TimeoutError):
            recalled = await asyncio.wait_for(in_thread(lambda: history.recall(self._env)), _CACHE_PATIENCE)
            history = recalled or history
        self._history, self._spoiled = history, 0
        for name, reason in history.left_out.items():
            self._tell(f"not learning {name}: {reason}")
        if known:
            self._drop_standby()
            choice = preload.choose("auto", program, forks_once=False, env=self._env)
            is_another = (choice.modules, choice.assumed) != (self.choice.modules, self.choice.assumed)
            if is_another or (self._current and self._current.learned):
                self._tell(f"importing anew: {changed or program.target} has changed")
                self._sound_choice, self.problem = choice, ""
                self._drop_current()
            self.choice = choice

    async def _must_start_anew(self) -> bool:
        standby = self._standby
        if standby and standby.is_useful and not self._is_learning and not self._next_for(standby):
            standby.set_standby(False)
            self._drop_current()
            self._current, self._standby = standby, None
        if not (server := self.server):
            self._drop_current()
            return not self._is_learning or bool(self._sound_choice.modules)
        if self._holds_left_out(server):
            self._drop_current()
        elif changed := await in_thread(lambda: files.first_changed(server.stamps)):
            self._tell(f"importing anew: {changed} has changed")
            self._sound_choice, self.problem = self.choice, ""
            self._drop_current()
            self._drop_standby()
        return not self.server

    async def _load_now(self) -> None:
        """The attempt waits for this, so there is one more try at most, with only what has passed."""
        self._drop_standby()
        passed: list[str] | None = None
        for _ in range(2):
            if not self._current:
                if self._has_given_up or not (self._sound_choice.modules or self._next_for(None, passed)):
                    return
                self._current = self._start(self._sound_choice)
            server = self._current
            await self._teach(server, passed)
            if server.is_useful:
                return
            passed = list(server.learned)
            self._drop_current()

    # Learning

    def _learn_in_background(self) -> None:
        rendezvous = self._config.rendezvous
        if self._is_learning or self._is_preparing or not (rendezvous.max_restarts or rendezvous.elastic):
            return
        if self._standby_has_work():
            self._is_learning = True
            self._tasks.start(self._teach_standby())

    def _standby_has_work(self) -> bool:
        best = self._standby or self.server
        if self._has_given_up or not (self._sound_choice.modules or self._next_for(None)):
            return False
        return bool(self._next_for(best) or (best and self._holds_left_out(best)))

    async def _teach_standby(self) -> None:
        try:
            await asyncio.sleep(0 if self._standby else _STANDBY_DELAY)
            while self._standby_has_work():
                if self._is_preparing and not self._standby:
                    return
                if self._standby and self._holds_left_out(self._standby):
                    self._drop_standby()
                standby = self._standby = self._standby or self._start(self._sound_choice)
                standby.set_standby(True)
                known = set(standby.learned) | set(self._current.learned if self._current else ())
                await self._teach(standby)
                if standby.is_useful:
                    if news := [name for name in standby.learned if name not in known]:
                        self._tell(f"learned for the next attempt: {formatting.some(news)}")
                elif standby is self._standby:
                    self._drop_standby()
                    if not standby.stamps:  # it died before it was ready
                        return
        finally:
            self._is_learning = False

    async def _teach(self, server: ForkServer, only: list[str] | None = None) -> None:
        await server.ready.wait()
        if server.is_problem_for_good and not self.server:
            self.give_up(server.problem)
        # A standby that was merely killed says nothing about the modules.
        is_telling = server is self._current or (server is self._standby and server.stamps)
        if server.problem and self._sound_choice.modules and is_telling:
            self.problem = self.problem or server.problem
            self._sound_choice = dataclasses.replace(self.choice, modules=server.preloaded)
        history, scanned = self._history, 0
        while history and server.is_alive and (name := self._next_for(server, only)):
            if scanned != len(history.sources):
                scanned, assigned = len(history.sources), await in_thread(history.assigned_variables)
                continue
            reply = await server.learn(
                name, history.imports[name], assigned=assigned, excluded=history.excluded
            )
            if self._has_given_up or server not in self.servers or history is not self._history:
                break
            history.note_reads(reply.get("read", []), self._env)
            if problem := reply.get("problem"):
                self._leave_out(history, name, problem, reply.get("modules", []))
            self._spoiled += bool(reply.get("spoiled"))
            if reply.get("spoiled") and self._spoiled >= _MOST_SPOILED:
                for other in [other for other in history.imports if other not in server.learned]:
                    self._leave_out(history, other, "too many imports before it were left out", [])
            self._save()

    def _next_for(self, server: ForkServer | None, only: list[str] | None = None) -> str:
        """The next import that the server has to make, or to check against new changes."""
        wanted, learned = self._history.wanted() if self._history else {}, server.learned if server else {}
        pending = (name for name, changes in wanted.items() if learned.get(name) != changes)
        return next((name for name in pending if only is None or name in only), "")

    def _holds_left_out(self, server: ForkServer) -> bool:
        return bool(self._history and self._history.left_out.keys() & server.learned.keys())

    def _leave_out(self, history: ImportHistory, name: str, reason: str, modules: list[str]) -> None:
        if name not in history.left_out:
            history.leave_out(name, reason, modules)
            self._tell(f"not learning {name}: {reason}")

    def _drop_current(self) -> None:
        if server := self._current:
            self._current = None
            server.end()

    def _drop_standby(self) -> None:
        if server := self._standby:
            self._standby = None
            server.end()

    def _tell(self, text: str) -> None:
        if self._config.verbose:
            self._say(text)

    # The cache

    def _save(self) -> None:
        """One write at a time, so that the last one wins, and a stuck disk holds only one thread."""
        self._unsaved = True
        if not self._saving or self._saving.wait(0):
            self._write()

    def _write(self) -> BlockingCall[None]:
        history, loop = self._history, asyncio.get_running_loop()
        assert history, "there is something to save"
        body, self._unsaved = codec.dumps(history), False

        def on_done() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(lambda: self._save() if self._unsaved else None)

        self._saving = BlockingCall(lambda: history.write(body), on_done)
        return self._saving
