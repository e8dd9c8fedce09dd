"""The agent's world on a real node: it carries out the agent's actions, and tells it what happens."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import signal
import socket
import time
import traceback
from dataclasses import field
from typing import TYPE_CHECKING

from dlaunch.collectives.ports import Ports
from dlaunch.launcher import events
from dlaunch.launcher.agent import interface as io
from dlaunch.launcher.agent.agent import Agent
from dlaunch.launcher.agent.announcements import announcements
from dlaunch.launcher.agent.attempt import AgentServices, Attempt
from dlaunch.launcher.agent.code import CodeSource, CodeUpdater
from dlaunch.launcher.agent.debugger_socket import DebuggerSocket
from dlaunch.launcher.agent.identity import describe_node
from dlaunch.launcher.agent.monitors import inquiry
from dlaunch.launcher.agent.monitors.activity import RankExaminer
from dlaunch.launcher.agent.monitors.monitors import Monitors
from dlaunch.launcher.agent.monitors.step_timeout import NEVER_GUARDED
from dlaunch.launcher.agent.preflight import Preflight
from dlaunch.launcher.agent.processes.helpers import HelperProcesses
from dlaunch.launcher.agent.processes.spawner import Spawner
from dlaunch.launcher.agent.ranks.step_monitor import StepMonitor
from dlaunch.launcher.agent.signals import STOP_SIGNALS, Signals
from dlaunch.launcher.agent.status.node_status import NodeStatus
from dlaunch.launcher.agent.status.work_monitor import WorkMonitor
from dlaunch.launcher.agent.store.store_host import StoreHost
from dlaunch.launcher.agent.supervision.grace import ExamineRanks, RanksExamined
from dlaunch.launcher.agent.supervision.supervisor_messages import (
    ClearRank,
    PrepareStop,
    RankStarted,
    SignalRank,
    SpawnRank,
    StopPrepared,
)
from dlaunch.launcher.agent.trace import Trace
from dlaunch.launcher.commits.service import SAVE_TIMEOUT, CommitService
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.logs.service import NodeLogs
from dlaunch.launcher.output import log
from dlaunch.launcher.output.console import FLUSH_PATIENCE, Console
from dlaunch.launcher.output.reporter import Reporter, StatusReporter
from dlaunch.launcher.record.recorder import Recorder
from dlaunch.launcher.rendezvous.clock import Clock
from dlaunch.launcher.rendezvous.commit_messages import CommitOrder
from dlaunch.launcher.rendezvous.member_driver import MemberDriver
from dlaunch.launcher.rendezvous.member_messages import (
    Connected,
    Elect,
    Paused,
    Reconnect,
    RunPreflight,
    Send,
)
from dlaunch.launcher.rendezvous.messages import Halt, Order
from dlaunch.launcher.rendezvous.roles import MASTER_PORTS
from dlaunch.launcher.tasks import Inbox, Tasks, first_of, in_thread
from dlaunch.launcher.terminal.launcher import Terminal
from dlaunch.launcher.terminal.messages import TerminalLink
from dlaunch.launcher.terminal.node import RankTerminals

if TYPE_CHECKING:
    from dlaunch.launcher.agent.debugger.service import Debuggers


@dataclass(frozen=True)
class Handover:
    """What a program that starts several nodes has settled for this one."""

    node_id: str
    launch_id: str = ""  # tells that their records belong together
    listener: socket.socket | None = None  # to serve the store on
    code: CodeSource | None = None  # unless the ranks run the files as they find them
    inbox: Inbox[io.Input | Exception] = field(default_factory=Inbox)
    terminal: TerminalLink | None = None  # to that program's


class NodeRuntime:
    def __init__(
        self, config: JobConfig, helpers: HelperProcesses, reporter: Reporter | None, handover: Handover
    ) -> None:
        self._config, self._inbox = config, handover.inbox
        self._node = node = describe_node(config, handover.node_id)
        self._clock = Clock(
            config.rendezvous.heartbeat_interval, on_pause=lambda seconds: self._inbox.post(Paused(seconds))
        )
        self._console = Console()
        self._terminal = Terminal(self._console)
        self._terminals = RankTerminals(
            self._console, handover.terminal or self._terminal.link(), self.perform
        )
        if config.verbose > 1:
            log.show_on(self._console, node.host)
        self._trace = Trace()
        # Each set of tasks is cancelled when what it serves has ended.
        self._node_tasks, self._attempt_tasks, self._watch_tasks = (Tasks(self._inbox.post) for _ in range(3))
        asyncio.get_running_loop().set_exception_handler(
            lambda _, context: self._inbox.post(context.get("exception") or RuntimeError(context["message"]))
        )
        metrics = self._serve_metrics(*config.metrics) if config.metrics else None
        self._recorder = Recorder.of_node(config, node, handover.launch_id) if config.record else None
        self._steps = StepMonitor()
        self._status = NodeStatus(config, node, self._steps, self._inbox.post, self.perform)
        self._logs = NodeLogs(
            config,
            node.id,
            self._console,
            self._recorder,
            lambda event: self._events.publish(event),  # past `perform`, whose log would be output in turn
            has_launcher=bool(handover.launch_id),
        )
        self._status.logs = self._logs
        self._events: events.EventStream = events.EventStream(
            (reporter or StatusReporter)(self._console),
            self._recorder,
            self._logs,
            metrics,
            self._status.on_event,
            self._steps.on_event,
        )
        self._store = StoreHost(config.store, config.job_id, handover.listener, config.rendezvous.min_nodes)
        if handover.code:
            self._status.code = CodeUpdater(handover.code, self._store, self._inbox.post)
        self._spawner = Spawner(
            config, helpers, self._console, self._inbox.post, self.perform, self._node_tasks
        )
        self._commits = CommitService(config, lambda: self._store.job_store, self._inbox.post, self.perform)
        self._services = AgentServices(
            config,
            node.host,
            helpers.env,
            self._store,
            self._spawner,
            self._console,
            self._commits,
            self._inbox.post,
            self.perform,
            self._steps,
            self._terminals,
            DebuggerSocket(self._on_prompt, post_mortem=config.post_mortem),
        )
        self._status.work = WorkMonitor(self._services)
        self._monitors = Monitors(self._services, self._status.work, self.perform)
        self._preflight = Preflight(self._services, self.perform)
        self._debuggers: Debuggers | None = None  # from the first prompt on
        self._examiner: RankExaminer | None = None  # once the attempt halts
        self._ports = Ports(0)
        self._driver = MemberDriver(
            config.rendezvous, node, self._store.open, self._inbox.post, self._status.queries.post
        )
        self._node_tasks.start(self._status.answer_queries(lambda: self._store.job_store))
        self._signals = Signals(self._services, self._status.ranks, self._node_tasks)
        self._node_tasks.start(self._terminals.run(on_resize=self._signals.pass_on_resize))

    def _serve_metrics(self, host: str, port: int) -> events.Subscriber:
        from dlaunch.launcher.metrics.collector import NodeMetrics, NodeReading
        from dlaunch.launcher.metrics.server import MetricsServer

        def read() -> NodeReading:
            view = dataclasses.replace(self._status.view(), history=self._steps.history())
            stable, traffic = self._commits.stable, self._driver.traffic
            return NodeReading(time.monotonic(), view, stable, traffic, self._store.usage)

        async def serve() -> None:
            where = "" if port else f" of {self._node.host}"  # what all nodes say alike is shown once
            self.perform(events.Notice(f"the metrics{where} are at {server.url}"))
            await server.run()

        metrics = NodeMetrics(self._config.job_id, os.path.basename(self._config.program.target))
        server = MetricsServer(host, port, lambda: metrics.collect(read()))
        self._node_tasks.start(serve())
        return metrics

    def _on_prompt(self, number: int, pid: int, sock: socket.socket) -> None:
        from dlaunch.launcher.agent.debugger import service

        self._debuggers = self._debuggers or service.Debuggers(self._services, self._node_tasks)
        self._status.open_debug_link = self._debuggers.open_link
        self._debuggers.connect(self._attempt, number, pid, sock)

    def _review_prompts(self) -> None:
        if self._debuggers:
            self._debuggers.review()

    async def run(self) -> Outcome:
        config = self._config
        agent = Agent(config.rendezvous, self._node, self)
        self._status.sample()
        try:
            outcome = await agent.run()
        except Exception as error:
            outcome = Outcome(self._explain(error), agent.member.status.attempt + 1)
        for tasks in (self._watch_tasks, self._attempt_tasks):
            tasks.cancel()
        self._spawner.close()
        self._terminals.close_input()
        if self._debuggers:
            self._debuggers.close()
        self._services.debugger.close()
        self._terminal.close()
        outcome = self._steps.conclude(await self._save_commits(outcome))
        if config.step_timeout and not (outcome.progress or outcome.cause):
            self.perform(events.Notice(NEVER_GUARDED))
        outcome = self._recorder.with_hint(outcome) if self._recorder else outcome
        self._status.sample()
        self.perform(events.JobEnded(config.job_id, outcome))
        await self._logs.close()
        await in_thread(lambda: self._disconnect(outcome))
        self._node_tasks.cancel()
        if outcome.cause is None and not agent.signals:
            await first_of(self._console.flush(None), self._next_signal(*STOP_SIGNALS))
        await self._console.flush(FLUSH_PATIENCE)
        return outcome

    async def _save_commits(self, outcome: Outcome) -> Outcome:
        """A job whose state cannot be written has not succeeded. Ctrl-C ends the wait, but TERM does not."""
        saving = asyncio.ensure_future(self._commits.close(outcome))
        impatience = self._next_signal(signal.SIGINT, signal.SIGQUIT)
        await first_of(asyncio.wait([saving], timeout=SAVE_TIMEOUT), impatience)
        if saving.done():
            failure = saving.result()
        else:
            message = f"{self._node.host} has not finished writing the state to --state-dir"
            self.perform(events.Notice(f"warning: {message}"))
            failure = Failure("internal", message, EXIT_LAUNCHER)
        # A batch script takes 143 to mean saved, and would requeue for ever a job that gets no further.
        if failure and outcome.exit_code in (0, 128 + signal.SIGTERM):
            return dataclasses.replace(outcome, cause=failure)
        return outcome

    def _disconnect(self, outcome: Outcome) -> None:
        self._driver.close(store_is_lost=outcome.cause is not None and outcome.cause.kind == "store-lost")
        if self._recorder:
            self._recorder.close()
        self._store.close()
        self._ports.release()

    async def _next_signal(self, *signals: int) -> None:
        while not (isinstance(event := await self._inbox.get(), io.Signalled) and event.signal in signals):
            pass

    # The agent's interface

    def now(self) -> float:
        return self._clock.now()

    async def receive(self, timeout: float) -> io.Input | None:
        event = await self._inbox.get(timeout)
        if isinstance(event, Exception):  # whatever went wrong in dlaunch, the job must not be left hanging
            event = io.NodeFault(self._explain(event))
        self._trace("hears", event)
        if isinstance(event, Connected):
            self._node = event.node
            self.perform(events.StoreLocated(self._store.url, self._store.server_id))
        elif isinstance(event, Order):
            self._steps.hear(event.steps)
        elif isinstance(event, RankStarted) and self._attempt.has_started_all:
            self._status.sample(soon_again=True)
            self.perform(events.RanksStarted(self._node.id))
        return event

    def perform(self, action: io.Action) -> None:
        self._trace("does", action)
        try:
            self._perform(action)
        except Exception as error:  # the agent then stops the ranks, and tells the other nodes why
            self._inbox.post(error)

    def _perform(self, action: io.Action) -> None:
        match action:
            case Send(leader, status):
                self._driver.perform(Send(leader, dataclasses.replace(status, steps=self._steps.news())))
            case Elect() | Reconnect():
                self._driver.perform(action)
            case RunPreflight():
                self._attempt_tasks.start(self._preflight.run(self._node))
            case io.PrepareAttempt(assignment):
                self._status.attempt = Attempt(self._services, assignment, self._attempt_tasks)
                self._examiner = None
                self._watch_tasks.start(self._prepare_and_watch(self._attempt))
                self._monitors.watch_firewalls(self._attempt, self._node.id)
            case SpawnRank(rank):
                self._attempt.spawn(rank)
            case ClearRank():
                from dlaunch.launcher.agent.roles.restart import clear_rank

                self._watch_tasks.start(clear_rank(self._services, self._attempt, action))
            case PrepareStop(halt):
                self._watch_tasks.cancel()
                self._attempt_tasks.start(self._prepare_stop(halt))
            case SignalRank(rank, signum, to_group):
                self._attempt.ranks[rank].stop(signum, to_group=to_group)
                self._review_prompts()
            case ExamineRanks():
                self._attempt_tasks.start(self._examine())
            case io.SignalLeftovers(signum, except_groups):
                if self._examiner:
                    self._examiner.leftovers_were_signalled = True
                groups = [self._attempt.ranks[rank].pid for rank in except_groups]
                self._spawner.signal_leftovers(signum, groups)
            case io.Sweep():
                self._attempt_tasks.cancel()
                self._attempt_tasks.start(self._sweep())
            case CommitOrder():
                self._commits.obey(action)
            case io.SettleCommits(with_copy):
                self._attempt_tasks.start(self._settle_commits(with_copy))
            case io.WakeHelpers():
                self._spawner.wake_helpers()
            case io.KillHelpers():
                self._spawner.kill_helpers()
            case _:
                self._events.publish(action)

    def renew_ports(self) -> list[int]:
        self._watch_tasks.cancel()
        self._terminals.close_input()
        # Reserved before the old ones go, so that a stale rank cannot reach the next attempt.
        worlds = self._config.roles or [self._config]
        used, self._ports = self._ports, Ports(sum(MASTER_PORTS + world.nproc for world in worlds))
        used.release()
        return self._ports.numbers

    # Actions that take time

    @property
    def _attempt(self) -> Attempt:
        assert self._status.attempt, "the agent prepares an attempt before it acts on one"
        return self._status.attempt

    async def _prepare_and_watch(self, attempt: Attempt) -> None:
        if code := self._status.code:
            await code.update(attempt.assignment, self._spawner.prepare)
        await attempt.prepare(self._ports.numbers)
        for event in announcements(self._services, attempt):
            self.perform(event)
        if failure := attempt.obstacle() or await self._commits.begin_attempt(attempt.commit_assignment):
            self._inbox.post(io.AttemptFault(failure))
            return
        self._inbox.post(io.AttemptPrepared())
        self._watch_tasks.start(self._services.cpus.watch(attempt.worlds, attempt.ranks))
        if any(role.is_awaited for role in self._config.rendezvous.roles):
            from dlaunch.launcher.agent.roles.ports import watch_ports

            self._watch_tasks.start(watch_ports(self._services, attempt))
        self._monitors.watch_ranks(attempt, until_halt=self._watch_tasks)

    async def _prepare_stop(self, halt: Halt) -> None:
        if attempt := self._status.attempt:
            attempt.note_halt(halt)
            self._review_prompts()
            self._examiner = self._examiner or RankExaminer(attempt, halt.signal)
            if halt.inquire:
                await inquiry.inquire(attempt)
        await self._spawner.count_processes()
        self._inbox.post(StopPrepared(halt, await self._signals.ranks_lack(halt.signal)))

    async def _examine(self) -> None:
        self._inbox.post(RanksExamined(await self._examiner.examine() if self._examiner else []))

    async def _sweep(self) -> None:
        survivors = await self._spawner.sweep()
        if self._debuggers:
            self._debuggers.close()
        if self._status.attempt:
            self._attempt.close()
        self._inbox.post(io.Swept(survivors))

    async def _settle_commits(self, with_copy: bool) -> None:
        await self._commits.settle(with_copy=with_copy)
        self._inbox.post(io.CommitsSettled())

    def _explain(self, error: Exception) -> Failure:
        detail = "" if isinstance(error, OSError) else "".join(traceback.format_exception(error))
        message, host = f"dlaunch cannot go on: {error}", self._node.host
        has_begun = any(self._status.ranks())
        return Failure("internal" if has_begun else "startup", message, EXIT_LAUNCHER, host, detail=detail)


def run_agent(
    config: JobConfig, helpers: HelperProcesses, reporter: Reporter | None, handover: Handover | None
) -> Outcome:
    async def main() -> Outcome:
        return await NodeRuntime(config, helpers, reporter, handover or Handover(helpers.node_id)).run()

    return asyncio.run(main())
