"""Watches one world of an attempt for stalls.

Every node follows its own ranks. One that sees a rank wait too long, or no step finish, asks all nodes,
so a job that runs well sends nothing for this.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses

from dlaunch.launcher.agent.attempt import AgentServices, Attempt
from dlaunch.launcher.agent.interface import AttemptFault
from dlaunch.launcher.agent.monitors.departure_monitor import DepartureMonitor
from dlaunch.launcher.agent.monitors.step_timeout import StepTimeout
from dlaunch.launcher.agent.prompt_count import PromptCount
from dlaunch.launcher.agent.status import rank_status
from dlaunch.launcher.agent.world import World
from dlaunch.launcher.failure import stalls, verdict
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.failure.views import RankView
from dlaunch.launcher.output.console import STDERR, STDOUT
from dlaunch.launcher.rank_names import origin
from dlaunch.launcher.rendezvous import pace, queries, wire
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.launcher.tasks import in_thread
from dlaunch.store import StoreError

_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.1, 3.0


class StallMonitor:
    def __init__(self, services: AgentServices, attempt: Attempt, world: World) -> None:
        config, self._store, self._post = services.config, services.store.job_store, services.post
        self._attempt, self._world, self._console = attempt, world, services.console
        self._departures = DepartureMonitor(services, attempt, world)
        self._prompts = PromptCount(self._store, attempt)
        self._control_key = config.store.control_key
        self._warn, self._timeout = config.stall_warn, config.stall_timeout
        self._threshold = min(self._warn, self._timeout or self._warn)
        self._steps = StepTimeout(config.step_timeout, attempt, services.publish)
        self._shortest = min(self._threshold, self._steps.seconds)
        self._period = min(max(self._shortest / 8, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        self._longest_pause = self._period + min(_LONGEST_PERIOD, self._steps.seconds / 2)
        self._loop = asyncio.get_running_loop()
        self._forced: dict[int, float] = {}
        self._stretch = max(self._period, self._shortest / 10, pace.round_seconds(attempt.assignment.nnodes))
        self._last_stretch = -1  # in which this node has offered to ask

    async def run(self) -> None:
        attempt = self._attempt
        if not self._world.is_service:
            attempt.tasks.start(self._departures.run())  # it goes on after this node's ranks have ended
        while True:
            before = self._loop.time()
            await asyncio.sleep(self._period)
            was_suspended = self._loop.time() - before > self._longest_pause
            # While nobody reads our output, a rank that writes blocks on its pipe.
            if was_suspended or any(map(self._console.is_congested, (STDOUT, STDERR))):
                attempt.held_up = self._loop.time()
            attempt.oom.refresh()
            await self._probe()
            if self._world.is_service:  # it may wait for its clients for ever
                continue
            own = self._of_world(rank_status.known_views(attempt))
            is_suspect = stalls.stalled_for(own) >= self._threshold or self._steps.symptom(own)
            if (is_suspect or self._steps.is_warning_due(own)) and await self._prompts.had_any():
                attempt.held_up = self._loop.time()
                continue
            self._steps.watch(own)
            if is_suspect:
                with contextlib.suppress(StoreError):  # the rendezvous judges the store
                    if failure := await in_thread(self._investigate):
                        log = self._attempt.log_path(failure)
                        self._post(AttemptFault(dataclasses.replace(failure, log=log)))
                        return

    async def _probe(self) -> None:
        """A rank that waits with the GIL held cannot say so: its stack is taken, but seldom."""
        silent, now = [], self._loop.time()
        for rank in (rank for rank in self._attempt.ranks.values() if origin(rank.world) == self._world.role):
            rank.check_presence()
            if rank.monitor and rank.is_running:
                rank.monitor.ask()
                patience = max(1.0, self._threshold / 2)
                if min(rank.monitor.silent_for, now - self._forced.get(rank.number, -patience)) >= patience:
                    self._forced[rank.number] = now
                    silent.append(rank.monitor.force_stack(unless_stopped=True))
        await asyncio.gather(*silent)

    def _investigate(self) -> Failure | None:
        store = self._store.prefixed(f"{self._world.assignment.key_prefix}/stalls")
        # Many nodes suspect the same stall. The first in each stretch of time asks for all.
        stretch = int((self._loop.time() - self._attempt.began) / self._stretch)
        if stretch == self._last_stretch:
            return None
        self._last_stretch = stretch
        state = wire.read_state(self._store) if store.add(f"asked/{stretch}", 1) == 1 else None
        if state is None or state.attempt != self._attempt.assignment.attempt:
            return None
        node_ids = [slot.id for slot in state.slots]
        ranks = self._ask(node_ids, Query("progress"))
        if self._steps.symptom(ranks):
            ranks = self._ask(node_ids, Query("stacks"))
            return stalls.explain(ranks, symptom) if (symptom := self._steps.symptom(ranks)) else None
        stalled = stalls.stalled_for(ranks)
        fatal = self._timeout is not None and stalled >= self._timeout
        episode = f"reported/{sum(rank.collectives for rank in ranks)}"
        if not fatal and (stalled < self._warn or store.add(episode, 0)):
            return None
        ranks = self._ask(node_ids, Query("stacks"))
        if stalls.stalled_for(ranks) < stalled:
            return None
        failure = stalls.explain(ranks)
        if fatal:
            return failure
        if store.add(episode, 1) == 1:
            queries.tell(
                self._store, node_ids, Query("stall", verdict.describe_stall(failure, self._timeout))
            )
        return None

    def _ask(self, node_ids: list[str], query: Query) -> list[RankView]:
        """Nothing, unless every node answers: a silent one is for the node timeout."""
        ours = dict.fromkeys(node_ids, self._control_key)  # on an open store, the others withhold stacks
        answers = queries.ask(self._store, node_ids, query, control_keys=ours).values()
        current = [view for view in answers if view.attempt == self._attempt.assignment.attempt]
        ranks = [rank for view in current for rank in view.ranks] if len(current) == len(node_ids) else []
        return self._of_world(ranks)

    def _of_world(self, ranks: list[RankView]) -> list[RankView]:
        """With those that it has spawned, and any at a prompt, since it may be waiting for that."""
        return [rank for rank in ranks if origin(rank) == self._world.role or rank.state == "debugger"]
