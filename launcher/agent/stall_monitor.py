"""Watches an attempt for stalls.

Every node follows its own ranks. One that sees a rank wait too long, or no step finish, asks all nodes,
so a job that runs well sends nothing for this.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses

from dlaunch.launcher.agent import rank_status
from dlaunch.launcher.agent.attempt import AgentServices, Attempt
from dlaunch.launcher.agent.departure_monitor import DepartureMonitor
from dlaunch.launcher.agent.interface import AttemptFault
from dlaunch.launcher.agent.step_timeout import StepTimeout
from dlaunch.launcher.failure import stalls, verdict
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.failure.views import RankView
from dlaunch.launcher.output.console import STDERR, STDOUT
from dlaunch.launcher.rendezvous import queries, wire
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.launcher.tasks import in_thread
from dlaunch.store import StoreError

_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.1, 3.0


class StallMonitor:
    def __init__(self, services: AgentServices, attempt: Attempt) -> None:
        config, self._store, self._post = services.config, services.store.job_store, services.post
        self._attempt, self._console = attempt, services.console
        self._departures = DepartureMonitor(services, attempt)
        self._control_key = config.store.control_key
        self._warn, self._timeout = config.stall_warn, config.stall_timeout
        self._threshold = min(self._warn, self._timeout or self._warn)
        self._steps = StepTimeout(config.step_timeout, attempt, services.publish)
        self._shortest = min(self._threshold, self._steps.seconds)
        self._period = min(max(self._shortest / 8, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        self._longest_pause = self._period + min(_LONGEST_PERIOD, self._steps.seconds / 2)
        self._loop = asyncio.get_running_loop()
        self._forced: dict[int, float] = {}

    async def run(self) -> None:
        attempt = self._attempt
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
            self._steps.watch(own := rank_status.known_views(attempt))
            if stalls.stalled_for(own) >= self._threshold or self._steps.symptom(own):
                with contextlib.suppress(StoreError):  # the rendezvous judges the store
                    if failure := await in_thread(self._investigate):
                        log = attempt.log_path(failure.rank or 0)
                        self._post(AttemptFault(dataclasses.replace(failure, log=log)))
                        return

    async def _probe(self) -> None:
        """A rank that waits with the GIL held cannot say so: its stack is taken, but seldom."""
        silent, now = [], self._loop.time()
        for rank in self._attempt.ranks.values():
            rank.check_presence()
            if rank.monitor and rank.is_running:
                rank.monitor.ask()
                patience = max(1.0, self._threshold / 2)
                if min(rank.monitor.silent_for, now - self._forced.get(rank.number, -patience)) >= patience:
                    self._forced[rank.number] = now
                    silent.append(rank.monitor.force_stack(unless_stopped=True))
        await asyncio.gather(*silent)

    def _investigate(self) -> Failure | None:
        store = self._store.prefixed(f"{self._attempt.assignment.key_prefix}/stalls")
        # Many nodes suspect the same stall. The first in each stretch of time asks for all.
        stretch = int((self._loop.time() - self._attempt.began) / max(self._period, self._shortest / 10))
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
        return [rank for view in current for rank in view.ranks] if len(current) == len(node_ids) else []
