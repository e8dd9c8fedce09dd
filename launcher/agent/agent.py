"""The agent's driver: carries out what the rendezvous decides, and tells it what happens here."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import signal
import traceback
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from dlaunch.collectives import network
from dlaunch.collectives.environment import ENDPOINTS_KEY
from dlaunch.collectives.ports import Ports
from dlaunch.launcher import formatting
from dlaunch.launcher.agent import rank_status
from dlaunch.launcher.agent.attempt import Attempt, Surroundings
from dlaunch.launcher.agent.desk import open_desk
from dlaunch.launcher.agent.helpers import HelperProcesses
from dlaunch.launcher.agent.identity import describe_node
from dlaunch.launcher.agent.narrator import Narrator
from dlaunch.launcher.agent.signals import Signals
from dlaunch.launcher.agent.spawner import Spawner
from dlaunch.launcher.agent.stall_monitor import StallMonitor
from dlaunch.launcher.agent.store_host import StoreAccess
from dlaunch.launcher.agent.waits import in_thread, unless_set
from dlaunch.launcher.config import rank_env
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.failure import verdict
from dlaunch.launcher.failure.outcome import Failure, Outcome, stopped_by
from dlaunch.launcher.failure.views import NodeView, RankView
from dlaunch.launcher.output.console import Console
from dlaunch.launcher.record.recorder import Recorder
from dlaunch.launcher.rendezvous import wire
from dlaunch.launcher.rendezvous.auth import REFUSAL, RequestVerifier
from dlaunch.launcher.rendezvous.member import Action, Examine, Finish, Notice, Restarting, Start, Waiting
from dlaunch.launcher.rendezvous.messages import Assignment, Halt, Node
from dlaunch.launcher.rendezvous.participant import Participant
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.launcher.rendezvous.state import MASTER_PORTS
from dlaunch.store import Store, StoreUnavailable

if TYPE_CHECKING:
    from dlaunch.launcher.health.preflight import Preflight

_FIRST_RECORD, _RECORD_PERIOD = 4.0, 10.0
# After a failure or a stop, output that nobody reads for this long is given up.
_FLUSH_PATIENCE = 2.0
_SHORTEST_ENDPOINT = len("1.1.1.1:10000,")


def run_agent(config: JobConfig, helpers: HelperProcesses) -> Outcome:
    async def main() -> Outcome:
        return await Agent(config, helpers).run()

    return asyncio.run(main())


class Agent:
    def __init__(self, config: JobConfig, helpers: HelperProcesses) -> None:
        self._config, self._env = config, helpers.env
        self._loop = asyncio.get_running_loop()
        self._node = describe_node(config, helpers.node_id)
        self._console = Console()
        self._narrator = Narrator(config, self._console, helpers.env)
        self._spawner = Spawner(config, helpers, self._console, self._on_guardian_lost)
        self._around = Surroundings(config, self._node.host, self._spawner, self._console, self._on_failure)
        self._access = StoreAccess(config.store, config.job_id)
        self._ports = Ports(MASTER_PORTS + config.nproc)
        self._attempt: Attempt | None = None
        self._running: asyncio.Task[None] | None = None
        self._preflight: Preflight | None = None
        self._examining: set[asyncio.Task[None]] = set()
        self._outcome: asyncio.Future[Outcome] = self._loop.create_future()
        self._interrupted = asyncio.Event()
        self._stop_signals = 0
        self._recorder = Recorder(config, self._node.id, self._node.host)
        self._gate = RequestVerifier(config.store.control_key)
        self._next_record: asyncio.TimerHandle | None = None
        self._loop.set_exception_handler(self._on_bug)
        self._participant = Participant(
            config.rendezvous, self._node, self._ports.numbers, self._open_store, self._act
        )
        Signals(self._spawner, lambda: self._attempt.ranks if self._attempt else [], self._on_stop_signal)
        self._record()

    async def run(self) -> Outcome:
        outcome = await self._outcome
        for task in self._examining:
            task.cancel()
        self._narrator.stop_waiting()
        if self._attempt:
            await self._attempt.clear(succeeded=outcome.cause is None)
        self._spawner.close()
        if outcome.cause and not outcome.cause.log and self._recorder.hint and outcome.attempts:
            outcome = dataclasses.replace(outcome, record=self._recorder.hint)
        text = verdict.describe(outcome, outcome.cause, f"job {self._config.job_id}") if outcome.cause else ""
        if outcome.cause and not self._config.relay_mark:
            self._console.say(text, alarm=outcome.cause.kind != "stopped")
        self._record()
        await self._participant.close()
        self._recorder.finish(outcome, text)
        await in_thread(self._access.close)
        self._ports.release()
        if outcome.cause is None and not self._stop_signals:
            await unless_set(self._interrupted, self._console.flush(None))
        await self._console.flush(_FLUSH_PATIENCE)
        return outcome

    def _open_store(self, node: Node) -> tuple[Store, Node]:
        """On the rendezvous' thread."""
        keys, node = self._access.open(node)
        self._node = node
        open_desk(self._loop, keys, node.id, self._answer)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._recorder.connected, self._access.url)
        return keys, node

    # What the rendezvous decides

    def _act(self, action: Action) -> None:
        match action:
            case Start(place, notes):
                self._narrator.stop_waiting()
                self._narrator.note(notes)
                previous, self._attempt = self._attempt, Attempt(self._around, place)
                self._running = self._start_task(self._run_attempt(self._attempt, previous))
            case Halt() if self._attempt:
                self._attempt.halt(action)
            case Examine():
                self._examine(action)
            case Notice(notes):
                self._narrator.note(notes)
            case Waiting(text):
                self._narrator.waiting(text)
            case Restarting(outcome) if outcome.cause:
                text = verdict.describe(outcome, outcome.cause, f"attempt {outcome.attempts}")
                self._narrator.restarting(outcome.attempts, text)
                self._recorder.note(text)
            case Finish(outcome) if not self._outcome.done():
                self._outcome.set_result(outcome)

    def _examine(self, request: Examine) -> None:
        from dlaunch.launcher.health.preflight import Preflight

        async def clear() -> None:
            if self._attempt:
                await self._attempt.clear(succeeded=False)

        def report(unfit: Failure | None) -> None:
            self._participant.tell(lambda member, now: member.examined(request, unfit))

        self._preflight = self._preflight or Preflight(self._config, self._spawner, self._narrator, clear)
        task = self._start_task(self._preflight.run(self._node, self._access.url, report))
        self._examining.add(task)
        task.add_done_callback(self._examining.discard)

    async def _run_attempt(self, attempt: Attempt, previous: Attempt | None) -> None:
        if previous:
            await previous.clear(succeeded=False)
        keys = self._participant.keys
        assert keys is not None, "an attempt begins through the store"
        if facts := await unless_set(attempt.halted, self._prepare(keys, attempt.place)):
            self._narrator.starting(attempt.place, self._spawner.preloaded, self._spawner.preload_problem)
            await attempt.start(keys, facts)
        self._record(again_in=_FIRST_RECORD)
        watch = StallMonitor(self._config, keys, attempt, self._on_failure)

        async def watch_until_halted() -> None:  # the task may be cancelled before it begins
            await unless_set(attempt.halted, watch.run())

        watching = self._start_task(watch_until_halted())
        await attempt.wait_for_ranks()
        watching.cancel()
        # Reserved before the old ones go, so that a stale rank cannot reach the next attempt.
        used, self._ports = self._ports, Ports(len(self._ports.numbers))
        used.release()
        self._participant.tell(lambda member, now: member.ranks_ended(self._ports.numbers))

    async def _prepare(self, keys: Store, place: Assignment) -> rank_env.AttemptFacts:
        endpoints = await _fetch_endpoints(keys, place)
        interfaces = network.interface_variables(place.address, self._env) if place.nnodes > 1 else {}
        await self._spawner.ready.wait()
        return rank_env.AttemptFacts(
            store_url=self._access.url,
            key_prefix=f"{wire.job_prefix(self._config.job_id)}/{place.keys}",
            shm_prefix=f"dlaunch-{place.keys.replace('/', '-')}-",
            ports=self._ports.numbers[MASTER_PORTS:],
            endpoints=endpoints,
            interfaces=interfaces,
        )

    # What happens here

    def _on_failure(self, failure: Failure) -> None:
        self._participant.tell(lambda member, now: member.rank_failed(failure))

    def _on_guardian_lost(self) -> None:
        message = f"the process that guards the ranks on {self._node.host} was killed"
        failure = Failure("node-lost", message, EXIT_LAUNCHER, self._node.host, retry=False)
        self._participant.tell(lambda member, now: member.give_up(failure))

    def _start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._on_bug(self._loop, {"exception": error})

    def _on_bug(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Whatever went wrong in the agent, the job must not be left hanging."""
        error = context.get("exception") or RuntimeError(context["message"])
        detail = "" if isinstance(error, OSError) else "".join(traceback.format_exception(error))
        failure = Failure(
            "startup", f"dlaunch cannot go on: {error}", EXIT_LAUNCHER, self._node.host, detail=detail
        )
        if self._attempt:
            self._attempt.kill()
        if not self._outcome.done():
            self._outcome.set_result(
                Outcome(failure, self._attempt.place.attempt + 1 if self._attempt else 0)
            )

    def _on_stop_signal(self, signum: int) -> None:
        self._stop_signals += 1
        self._interrupted.set()
        reason = stopped_by(signum, self._node.host)
        if self._stop_signals == 1 and signum == signal.SIGINT and self._attempt:
            grace = formatting.duration(self._config.rendezvous.grace)
            self._narrator.note([f"stopping; the ranks have {grace}. Press Ctrl-C again to kill them."])
        self._participant.tell(lambda member, now: member.stop(signum, reason))
        impatient = signum == signal.SIGQUIT or (signum == signal.SIGINT and self._stop_signals > 1)
        if self._attempt and (impatient or self._outcome.done()):
            self._attempt.kill()

    # Queries

    def _view(self, ranks: list[RankView] | None = None) -> NodeView:
        attempt = self._attempt
        if ranks is None:
            ranks = rank_status.known_views(attempt) if attempt else []
        stopping = attempt and attempt.halted.is_set()
        activity = self._narrator.waits_for or (
            "stopping" if stopping else "running" if attempt else "starting"
        )
        return NodeView(
            self._node.id, self._node.host, attempt.place.attempt if attempt else -1, activity, ranks
        )

    async def _answer(self, query: Query) -> NodeView:
        if not self._gate.admits(query.kind, query.reply_to, query.proof):
            return dataclasses.replace(await self._answer(Query("progress")), refusal=REFUSAL)
        if query.kind == "notice":
            self._narrator.stalled(query.text)
            self._recorder.note(query.text)
        elif query.kind == "stop":
            reason = stopped_by(signal.SIGTERM, self._node.host)
            reason = dataclasses.replace(reason, message=f"stopped by `dlaunch stop` from {query.text[:80]}")
            self._participant.tell(lambda member, now: member.stop(signal.SIGTERM, reason, whole_job=True))
        elif self._attempt:
            stacks, usage = query.kind == "stacks", query.kind == "status"
            return self._view(await rank_status.fresh_views(self._attempt, stacks=stacks, usage=usage))
        return self._view()

    def _record(self, again_in: float = _RECORD_PERIOD) -> None:
        if self._next_record:
            self._next_record.cancel()
        self._next_record = self._loop.call_later(again_in, self._record)
        ranks = self._attempt.ranks if self._attempt else []
        self._recorder.update(self._view(), {rank.number: rank.recent_output() for rank in ranks})


async def _fetch_endpoints(keys: Store, place: Assignment) -> str:
    """Paddle wants every rank's endpoint in the environment, where only so many fit."""
    if place.world_size * _SHORTEST_ENDPOINT > rank_env.LONGEST_VALUE:
        return ""
    while True:  # until the rendezvous gives the store up, and halts the attempt
        with contextlib.suppress(StoreUnavailable):
            endpoints = await in_thread(lambda: keys.get(f"{place.keys}/{ENDPOINTS_KEY}"))
            return endpoints.decode() if len(endpoints) <= rank_env.LONGEST_VALUE else ""
        await asyncio.sleep(0.2)
