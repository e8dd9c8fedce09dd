"""Keeps the timed steps of this node's ranks, and sums up a block of them when it is asked."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING

from dlaunch.launcher import cgroups
from dlaunch.launcher.agent.attempt import AgentServices, Attempt
from dlaunch.launcher.agent.world import World
from dlaunch.launcher.child_channel import ChildMessage
from dlaunch.launcher.output.console import STDERR, STDOUT
from dlaunch.launcher.steps.work import NodeWork, StepWork

if TYPE_CHECKING:
    from dlaunch.launcher.agent.status.throttling import Throttling

_STEPS_KEPT = 256
_SHARES_FADE = 0.6  # with each batch
_LEFT_BEHIND = 5.0  # seconds: a rank whose last batch is that much older than another's has ceased to step


class _RankSteps:
    def __init__(self) -> None:
        self.steps: deque[StepWork] = deque(maxlen=_STEPS_KEPT)
        self.heard_at = self.sample_period = 0.0
        self.seconds = self.waiting = self.loading = 0.0  # fading sums


class WorkMonitor:
    def __init__(self, services: AgentServices) -> None:
        self._services, self._loop = services, asyncio.get_running_loop()
        self._attempt = -1
        self._ranks: dict[int, _RankSteps] = {}
        self._throttling: dict[str, Throttling] = {}  # by role
        self._summed_at: dict[str, float] = {}
        self._first_heard = self._congested_at = 0.0
        self.has_news = asyncio.Event()
        services.steps.subscribe(self._hear)

    def _hear(self, attempt: int, rank: int, batch: ChildMessage) -> None:
        if attempt < self._attempt or "work" not in batch:
            return
        if attempt > self._attempt:
            self._attempt, self._ranks, self._summed_at, self._first_heard = (
                attempt,
                {},
                {},
                self._loop.time(),
            )
        steps = [StepWork(row[0], row[1], *[time / 1e6 for time in row[2:]]) for row in batch["work"]]
        own = self._ranks.get(rank) or self._ranks.setdefault(rank, _RankSteps())
        if own.steps and steps[0].step <= own.steps[-1].step:  # the count has begun anew
            own.steps.clear()
        own.steps += steps
        own.heard_at, own.sample_period = self._loop.time(), batch["sample_period"]
        own.seconds = _SHARES_FADE * own.seconds + sum(step.seconds for step in steps)
        own.waiting = _SHARES_FADE * own.waiting + sum(step.waiting for step in steps)
        own.loading = _SHARES_FADE * own.loading + sum(step.loading for step in steps)
        services = self._services
        if own.seconds:
            waiting, loading = (min(max(time / own.seconds, 0.0), 1.0) for time in (own.waiting, own.loading))
            services.steps.set_shares(rank, waiting if batch["has_waits"] else None, loading)
        services.steps.is_host_time |= batch["on_device"] or services.config.device != "cpu"
        if any(map(services.console.is_congested, (STDOUT, STDERR))):
            self._congested_at = own.heard_at
        self.has_news.set()

    def timed_steps(self, world: World) -> list[int]:
        """The numbers of those that are kept, up to the last of which all ranks have told."""
        if world.assignment.attempt != self._attempt:
            return []
        ranks = self._of(world).values()
        latest = max((own.heard_at for own in ranks), default=0.0)
        current = [own.steps for own in ranks if own.steps and own.heard_at > latest - _LEFT_BEHIND]
        return [step.step for step in min(current, key=lambda steps: steps[-1].step, default=())]

    def _of(self, world: World) -> dict[int, _RankSteps]:
        return {rank: own for rank, own in self._ranks.items() if rank in world.numbers}

    async def summarise(
        self, attempt: Attempt, world: World, after: int, last: int, *, named: Collection[int]
    ) -> NodeWork | None:
        """None if these steps say nothing of the job, since a debugger or dlaunch itself has held a rank."""
        from dlaunch.launcher.agent.status.throttling import Throttling
        from dlaunch.launcher.slow import blocks

        role = world.role
        since, self._summed_at[role] = self._summed_at.get(role, self._first_heard), self._loop.time()
        throttling = self._throttling[role] = self._throttling.get(role) or Throttling(world.config)
        quotas, gpus = throttling.of_cpus(attempt), await throttling.of_gpus(list(world.numbers))
        states = [rank.monitor.state() for rank in attempt.ranks.values() if rank.monitor]
        is_held = max(attempt.held_up, self._congested_at) > since or "debugger" in states
        if is_held or attempt.assignment.attempt != self._attempt:
            return None
        by_rank = {}
        for rank, own in self._of(world).items():
            steps = [step for step in own.steps if after < step.step <= last]
            while len(own.steps) > 1 and own.steps[0].step <= after:
                own.steps.popleft()
            by_rank[rank] = blocks.RankBlock(
                steps, own.sample_period, *quotas.get(rank, (0.0, "")), gpus.get(rank)
            )
        return blocks.summarise(
            attempt.host,
            by_rank,
            named=named,
            is_crowded=world.config.is_bound_tightly or len(attempt.ranks) > cgroups.allowed_cpus(),
            is_host_time=self._services.steps.is_host_time,
        )
