"""Looks for what holds the job back. A world's node 0 asks its nodes about one block after another.

An answer has a fixed size, and a job on one node sends the store nothing. slow/judge.py decides.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from dlaunch.launcher import events
from dlaunch.launcher.agent.attempt import AgentServices, Attempt
from dlaunch.launcher.agent.status.work_monitor import WorkMonitor
from dlaunch.launcher.agent.world import World
from dlaunch.launcher.failure.views import NodeView, Profile
from dlaunch.launcher.rendezvous import pace, queries, wire
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.launcher.tasks import in_thread
from dlaunch.store import StoreError

if TYPE_CHECKING:
    from dlaunch.launcher.slow.judge import Finding, SlowJudge

_WARM_UP, _BLOCK_STEPS = 5, 8
_SHORT_PERIOD, _LONG_PERIOD, _YOUNG = 1.0, 3.0, 15.0  # the short one early in an attempt, and on a suspicion
_BUSIEST = 0.02  # the share of its time that node 0 spends on this, however many nodes answer
_SAMPLING = 1.0


class SlowMonitor:
    """For one role: a rank is compared only with its like."""

    _judge: SlowJudge  # from the job's first step on
    _world: World

    def __init__(
        self, services: AgentServices, work: WorkMonitor, publish: Callable[[events.Slowed], None]
    ) -> None:
        self._services, self._work, self._publish = services, work, publish
        self._other_nodes: dict[str, Sequence[int]] = {}  # with their ranks

    async def run(self, attempt: Attempt, world: World) -> None:
        if world.assignment.node_rank != 0 or world.is_service:
            return
        self._world = world
        try:
            await self._watch(attempt)
        except Exception as error:  # no reason to end the job
            self._services.publish(events.Notice(f"warning: cannot look for slow ranks any more: {error!r}"))

    async def _watch(self, attempt: Attempt) -> None:
        loop, work, self._other_nodes = asyncio.get_running_loop(), self._work, {}
        while not (steps := work.timed_steps(self._world)):
            work.has_news.clear()
            await work.has_news.wait()
        from dlaunch.launcher.slow.judge import SlowJudge

        judge = self._judge = getattr(self, "_judge", None) or SlowJudge()
        judge.interrupt()
        judge.names = attempt.names
        after, began, rest = steps[0] + _WARM_UP, loop.time(), 0.0
        judged_at = began
        while not attempt.is_stopping:
            is_urgent = judge.has_suspects or loop.time() - began < _YOUNG
            await asyncio.sleep(max(0, rest - _LONG_PERIOD))  # apart, since nodes keep only the latest steps
            earlier = work.timed_steps(self._world)
            await asyncio.gather(
                self._sample(attempt),
                asyncio.sleep(max(min(rest, _LONG_PERIOD), _SHORT_PERIOD) if is_urgent else _LONG_PERIOD),
            )
            # Other nodes hear of a step up to a batch later than this one.
            steps = earlier if self._world.assignment.nnodes > 1 else work.timed_steps(self._world)
            if steps and steps[-1] < after - _WARM_UP - 1:  # the count has begun anew
                after = steps[0] + _WARM_UP
            if sum(step > after for step in steps) >= _BLOCK_STEPS:
                asked_at, cpu = loop.time(), time.process_time()
                with contextlib.suppress(StoreError):  # the rendezvous judges the store
                    await self._judge_block(attempt, after, steps[-1], asked_at - judged_at)
                after, judged_at, rest = steps[-1], asked_at, min(time.process_time() - cpu, 1.0) / _BUSIEST
                rest = max(rest, pace.round_seconds(self._world.assignment.nnodes))

    async def _judge_block(self, attempt: Attempt, after: int, last: int, seconds: float) -> None:
        judge = self._judge
        own = await self._work.summarise(attempt, self._world, after, last, named=judge.named)
        others = await self._ask(
            attempt, Query("work", ranks=judge.named, steps=(after, last), role=self._world.role)
        )
        nodes = [node for node in (own, *(view.work for view in others)) if node]
        if len(nodes) < self._world.assignment.nnodes or attempt.is_stopping:
            judge.interrupt()
            return
        for finding in judge.observe(nodes, seconds):
            await self._announce(finding)

    async def _sample(self, attempt: Attempt) -> None:
        if not (ranks := self._judge.to_sample()):
            return
        from dlaunch.launcher.agent.status import sampler

        async def remote() -> list[Profile]:
            query = Query("profile", ranks=tuple(ranks - set(attempt.ranks)), seconds=_SAMPLING)
            with contextlib.suppress(StoreError):
                views = await self._ask(attempt, query) if query.ranks else []
                return [profile for view in views for profile in view.profiles]
            return []

        here, there = await asyncio.gather(sampler.sample_stacks(attempt, ranks, _SAMPLING), remote())
        self._judge.add_profiles(here + there, _SAMPLING)

    async def _ask(self, attempt: Attempt, query: Query) -> list[NodeView]:
        """The other nodes; for a profile, only those that have its ranks."""
        assignment, store = self._world.assignment, self._services.store.job_store

        def ask() -> list[NodeView]:
            if (
                not self._other_nodes
                and (state := wire.read_state(store))
                and state.attempt == assignment.attempt
            ):
                ranks = {slot.id: own for slot, own in state.ranks()}
                self._other_nodes = {each: ranks[each] for each in state.nodes_of(self._world.role)[1:]}
            asked = [
                node_id
                for node_id, own in self._other_nodes.items()
                if query.kind != "profile" or any(rank in own for rank in query.ranks)
            ]
            keys = dict.fromkeys(asked, self._services.config.store.control_key)
            answers = queries.ask(store, asked, query, queries.PATIENCE + query.seconds, keys)
            return [view for view in answers.values() if view.attempt == assignment.attempt]

        return await in_thread(ask) if assignment.nnodes > 1 else []

    async def _announce(self, finding: Finding) -> None:
        for slow in finding.slow:
            self._services.steps.found_slow(slow)
        self._publish(events.Slowed(finding.text))
        if others := list(self._other_nodes):
            store = self._services.store.job_store
            await in_thread(lambda: queries.tell(store, others, Query("slow", finding.text)))
