"""What this node says of itself: every few seconds for its record, and in answer to queries."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import re
import signal
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from dlaunch.launcher import codec, events
from dlaunch.launcher.agent.attempt import Attempt
from dlaunch.launcher.agent.code import CodeUpdater
from dlaunch.launcher.agent.interface import RestartRequested, StopRequested
from dlaunch.launcher.agent.ranks.rank import Rank
from dlaunch.launcher.agent.ranks.step_monitor import StepMonitor
from dlaunch.launcher.agent.status import rank_status
from dlaunch.launcher.agent.status.work_monitor import WorkMonitor
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.failure.outcome import stopped_by
from dlaunch.launcher.failure.views import NodeView, RankView
from dlaunch.launcher.rendezvous import queries
from dlaunch.launcher.rendezvous.messages import Node
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.launcher.tasks import Inbox, Tasks, in_thread
from dlaunch.store import Store, StoreError
from dlaunch.store.mailbox import Mailboxes

if TYPE_CHECKING:
    from dlaunch.launcher.agent.status.usage import UsageMeter
    from dlaunch.launcher.logs.service import NodeLogs

_FIRST_SAMPLE, _SAMPLE_PERIOD = 4.0, 10.0
_MOST_PROFILES = 4
_MOST_HISTORIES = 32  # nodes that send theirs through the store; a larger job's are in its record


class NodeStatus:
    def __init__(
        self,
        config: JobConfig,
        node: Node,
        steps: StepMonitor,
        post: Callable[[StopRequested | RestartRequested], None],
        publish: events.Subscriber,
    ) -> None:
        self._node, self._post, self._publish = node, post, publish
        self._config, self._steps = config, steps
        self._verifier = queries.RequestVerifier(config.store.control_key)
        self._debug_verifier = queries.RequestVerifier(config.store.prompt_key)
        self.open_debug_link: Callable[[], str] = str  # once a rank has been at a prompt
        self._waits_for = ""
        self._meters: dict[str, UsageMeter] = {}  # by role
        self._profiles = 0  # that are being taken
        self._next_sample: asyncio.TimerHandle | None = None
        self.queries: Inbox[bytes] = Inbox()
        self.attempt: Attempt | None = None  # the latest
        self.work: WorkMonitor | None = None
        self.code: CodeUpdater | None = None
        self.logs: NodeLogs | None = None

    def ranks(self) -> Collection[Rank]:
        return self.attempt.ranks.values() if self.attempt else ()

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Waiting | events.Joined):
            self._waits_for = event.reason if isinstance(event, events.Waiting) else ""

    def sample(self, *, soon_again: bool = False) -> None:
        if self._next_sample:
            self._next_sample.cancel()
        delay = _FIRST_SAMPLE if soon_again else _SAMPLE_PERIOD
        self._next_sample = asyncio.get_running_loop().call_later(delay, self.sample)
        output = {str(rank.number): rank.recent_output() for rank in self.ranks()}
        self._publish(events.Sampled(self._with_history(self._view()), output))

    async def answer_queries(self, job_store: Callable[[], Store]) -> None:
        slow_replies = Tasks(lambda _: None)  # a short outage of the store
        with contextlib.ExitStack() as stack:
            stack.callback(slow_replies.cancel)
            while True:
                data = await self.queries.get() or b""
                with contextlib.suppress(
                    ValueError, RecursionError, StoreError
                ):  # no query, or a short outage
                    query, store = codec.loads(Query, data), job_store()
                    if query.kind == "profile":
                        slow_replies.start(self._reply(store, query))
                    elif query.kind == "logs" and self.logs:
                        slow_replies.start(self.logs.answer(store, query))
                    else:
                        await self._reply(store, query)

    async def _reply(self, store: Store, query: Query) -> None:
        try:
            view = await self._answer(query)
        except Exception as error:  # no reason to end the job, nor to leave the other nodes' questions open
            self._publish(events.Notice(f"warning: {self._node.host} cannot examine its ranks: {error!r}"))
            view = self._view()
        if query.reply_to:
            await in_thread(lambda: Mailboxes(store).post([(query.reply_to, codec.dumps(view))]))

    async def _answer(self, query: Query) -> NodeView:
        if query.kind == "debug":
            if not self._debug_verifier.admits(query.kind, query.reply_to, query.proof):
                return dataclasses.replace(self._view([]), refusal=queries.REFUSAL)
            return dataclasses.replace(self._view([]), link=self.open_debug_link())
        if not self._verifier.admits(query.kind, query.reply_to, query.proof):
            return dataclasses.replace(await self._answer(Query("progress")), refusal=queries.REFUSAL)
        if query.kind == "stall":
            self._publish(events.Stalled(query.text))
        elif query.kind == "slow":
            self._publish(events.Slowed(query.text))
        elif query.kind == "message":
            self._publish(events.Message(query.text))
        elif query.kind == "notice":
            self._publish(events.Notice(query.text))
        elif query.kind == "port":
            return await self._with_port(query.text)
        elif query.kind == "spawn" and self.attempt:
            self.attempt.tasks.start(self.attempt.dynamic.obey(query))
        elif query.kind == "restart" and self.code and self.attempt:
            sources = [path for each in self._config.per_program() for path in each.program.sources()]
            problem = await self.code.renew(query.text, self.attempt.assignment, sources)
            refusal = f"{problem}; it goes on with the old code" if problem else ""
            return dataclasses.replace(self._view(), refusal=refusal, ask_again=problem is None)
        elif query.kind == "restart":
            errors = (each.program.syntax_error() for each in self._config.per_program())
            if problem := await in_thread(lambda: next(filter(None, errors), "")):
                return dataclasses.replace(self._view(), refusal=f"{problem}; it goes on with the old code")
            self._post(RestartRequested())
        elif query.kind == "stop":
            message = f"stopped by `dlaunch stop` from {query.text[:80]}"
            self._post(
                StopRequested(
                    dataclasses.replace(stopped_by(signal.SIGTERM, self._node.host), message=message)
                )
            )
        elif self.attempt and query.kind == "profile":
            return await self._with_profiles(self.attempt, query)
        elif self.attempt and self.work and query.kind == "work":
            world = next((world for world in self.attempt.worlds if world.role == query.role), None)
            work = (
                await self.work.summarise(self.attempt, world, *query.steps, named=query.ranks)
                if world
                else None
            )
            return NodeView(self._node.id, self._node.host, self.attempt.assignment.attempt, "", work=work)
        elif self.attempt and query.kind == "waits":
            return self._view(await rank_status.wait_views(self.attempt))
        elif self.attempt and query.kind == "stacks":
            return await self._with_stacks(self.attempt)
        elif attempt := self.attempt:
            views = await rank_status.fresh_views(attempt, stacks=False)
            if query.kind != "status":
                return self._view(views)
            views = await self._with_usage(views, attempt)  # the steps go on meanwhile
            view = self._view([self._steps.with_steps(each, attempt.held_up) for each in views])
            return self._with_history(view) if attempt.assignment.nnodes <= _MOST_HISTORIES else view
        return self._view()

    def _with_history(self, view: NodeView) -> NodeView:
        return dataclasses.replace(view, history=self._steps.history())

    async def _with_usage(self, views: list[RankView], attempt: Attempt) -> list[RankView]:
        from dlaunch.launcher.agent.status.usage import UsageMeter

        by_world = await asyncio.gather(
            *(
                self._meters.setdefault(world.role, UsageMeter(world.config)).added_to(
                    [view for view in views if view.rank in world.numbers], world.numbers.start
                )
                for world in attempt.worlds
            )
        )
        return [view for own in by_world for view in own]

    async def _with_stacks(self, attempt: Attempt) -> NodeView:
        from dlaunch.launcher.agent.status import sampler

        views, workers = await asyncio.gather(
            rank_status.fresh_views(attempt, stacks=True), sampler.worker_stacks(attempt)
        )
        return self._view([dataclasses.replace(view, workers=workers.get(view.rank, [])) for view in views])

    async def _with_profiles(self, attempt: Attempt, query: Query) -> NodeView:
        from dlaunch.launcher.agent.status import sampler

        if self._profiles >= _MOST_PROFILES:
            refusal = f"{_MOST_PROFILES} other profiles of it are being taken; try again after them"
            return dataclasses.replace(self._view([]), refusal=refusal)
        self._profiles += 1
        try:
            profiles = await sampler.sample_stacks(attempt, set(query.ranks), query.seconds)
        finally:
            self._profiles -= 1
        return dataclasses.replace(self._view(), profiles=profiles)

    def view(self) -> NodeView:
        """It costs the ranks nothing."""
        return self._view()

    async def _with_port(self, text: str) -> NodeView:
        from dlaunch.launcher.agent.status import connections  # one node is never asked

        view = self._view([])
        if not (attempt := self.attempt) or attempt.is_stopping or not re.fullmatch("[0-9]{1,5}", text):
            return view
        port, pids = int(text), [rank.pid for rank in self.ranks() if rank.is_running]
        listens = port in attempt.agent_ports or await in_thread(
            lambda: connections.listens(pids, attempt.assignment.address, port)
        )
        return dataclasses.replace(view, listens=listens)

    def _view(self, ranks: list[RankView] | None = None) -> NodeView:
        node, attempt = self._node, self.attempt
        waiting = self._waits_for and f"waiting: {self._waits_for}"
        if attempt is None:
            return NodeView(node.id, node.host, -1, waiting or "starting")
        activity = waiting or ("stopping" if attempt.is_stopping else "running")
        ranks = rank_status.known_views(attempt) if ranks is None else ranks
        return NodeView(
            node.id, node.host, attempt.assignment.attempt, activity, ranks, progress=self._steps.progress()
        )
