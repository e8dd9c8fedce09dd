"""Ends an attempt whose ranks wait for one that has left with status 0.

Nothing runs for this until a rank has left and the others have run on for a while. The first node to see that
then follows all ranks, to the attempt's end.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from typing import Literal

from dlaunch.launcher.agent.attempt import AgentServices, Attempt
from dlaunch.launcher.agent.interface import AttemptFault
from dlaunch.launcher.agent.world import World
from dlaunch.launcher.failure.views import NodeView, RankView
from dlaunch.launcher.rank_names import is_spawned
from dlaunch.launcher.rendezvous import queries, wire
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.launcher.tasks import in_thread
from dlaunch.store import StoreError

_FIRST_LOOK = 1.0
_TIME_TAKEN = 5.0  # for a verdict, roughly. A shorter --stall-timeout must not race with it.
_SHORT_PERIOD, _LONG_PERIOD = 0.5, 3.0  # the long one as the stall watch has it


def _age(rank: RankView) -> float:
    """Of its wait, or -1. One that has been measured for long needs no haste."""
    return rank.wait.seconds if rank.wait else 0.0 if rank.state == "waiting" else -1.0


class DepartureMonitor:
    def __init__(self, services: AgentServices, attempt: Attempt, world: World) -> None:
        self._config, self._store, self._post = services.config, services.store.job_store, services.post
        self._attempt, self._world = attempt, world
        self._node_ids: list[str] = []
        self._ended: dict[str, NodeView] = {}  # nodes whose ranks have all exited need no more asking

    async def run(self) -> None:
        attempt, loop = self._attempt, asyncio.get_running_loop()
        await self._world.one_has_left.wait()
        if self._world.assignment.world_size == 1 and not any(map(is_spawned, attempt.worlds)):
            return
        limit = self._config.stall_timeout or 0
        await asyncio.sleep(_FIRST_LOOK + (limit if limit < _TIME_TAKEN else 0))
        from dlaunch.launcher.agent.dynamic.departures import to_judge
        from dlaunch.launcher.agent.monitors import departures  # few jobs come this far

        judge, period = departures.DepartureJudge(), _SHORT_PERIOD
        while not attempt.is_stopping:
            began, period = loop.time(), min(1.5 * period, _LONG_PERIOD)
            with contextlib.suppress(StoreError):  # the rendezvous judges the store
                if not self._node_ids and not await in_thread(self._claim):
                    return
                ranks = await self._ask("waits")
                if departure := judge.observe(to_judge(ranks), loop.time()):
                    failure = departures.explain(departure, await self._ask("stacks") or ranks)
                    if not attempt.is_stopping:
                        log = attempt.log_path(failure)
                        self._post(AttemptFault(dataclasses.replace(failure, log=log)))
                    return
                if any(0 <= _age(rank) < 2 * _TIME_TAKEN for rank in ranks):
                    period = _SHORT_PERIOD
            await asyncio.sleep(max(period, 2 * (loop.time() - began)))  # many or large ranks take longer

    def _claim(self) -> bool:
        assignment = self._world.assignment
        key, ours = f"{assignment.key_prefix}/stalls/departures", str(assignment.node_rank).encode()
        state = wire.read_state(self._store) if self._store.compare_set(key, None, ours) == ours else None
        if state and state.attempt == assignment.attempt:
            self._node_ids = [slot.id for slot in state.slots]
        return bool(self._node_ids)

    async def _ask(self, kind: Literal["waits", "stacks"]) -> list[RankView]:
        """Nothing, unless all nodes answer and no rank has failed: those cases have verdicts of their own."""
        from dlaunch.launcher.agent.dynamic.departures import of_role

        assignment = self._world.assignment
        keys = {each: self._config.store.control_key for each in self._node_ids if each not in self._ended}
        answers = await in_thread(
            lambda: queries.ask(self._store, list(keys), Query(kind), control_keys=keys)
        )
        nodes = [
            node
            for node in (self._ended | answers).values()
            if node.attempt == assignment.attempt and node.activity != "stopping"
        ]
        ranks = of_role([rank for node in nodes for rank in node.ranks], self._world.role)
        if sum(not is_spawned(rank) for rank in ranks) < assignment.world_size or any(
            rank.status for rank in ranks
        ):
            return []
        self._ended = {node.id: node for node in nodes if all(rank.status == 0 for rank in node.ranks)}
        return ranks
