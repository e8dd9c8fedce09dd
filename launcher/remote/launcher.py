"""Starts a node on every listed host, and relays: signals and news of each other to them, their output and
events to the user. What becomes of the job is for its rendezvous to decide.

    log in everywhere ──► every node has checked the request ──► all join ──► each ends, or is lost
                                                                       and logged in to again
"""

from __future__ import annotations

import asyncio
import dataclasses
import os
import resource
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from dlaunch.launcher import events, formatting, launch
from dlaunch.launcher.agent.interface import Signalled
from dlaunch.launcher.agent.signals import handle_signals
from dlaunch.launcher.commits.service import SAVE_TIMEOUT
from dlaunch.launcher.config import configure
from dlaunch.launcher.config.hostfile import Host
from dlaunch.launcher.config.output import SILENT
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import EXIT_TIMEOUT, RequestError
from dlaunch.launcher.failure import root_cause
from dlaunch.launcher.failure.outcome import Failure, Outcome, stopped_by
from dlaunch.launcher.logs.service import LauncherLogs
from dlaunch.launcher.output.console import FLUSH_PATIENCE, Console
from dlaunch.launcher.output.reporter import Reporter
from dlaunch.launcher.record.recorder import Recorder
from dlaunch.launcher.remote import login, node_settings, stdin
from dlaunch.launcher.remote.connection import RemoteNode
from dlaunch.launcher.remote.merge import EventMerger
from dlaunch.launcher.remote.pacing import Logins
from dlaunch.launcher.remote.protocol import (
    VERSION,
    Command,
    JoinCommand,
    NodeNews,
    NodeRequest,
    Ready,
    StdinTaken,
    StoreRoute,
    new_mark,
)
from dlaunch.launcher.remote.rejoin import Rejoiner
from dlaunch.launcher.remote.sync_protocol import SyncMessage
from dlaunch.launcher.remote.working_folder import WorkingFolder
from dlaunch.launcher.rendezvous.failures import with_store
from dlaunch.launcher.rendezvous.member_messages import NodeGone
from dlaunch.launcher.rendezvous.messages import FAILURE_GRACE
from dlaunch.launcher.tasks import Tasks, first_of, in_thread
from dlaunch.launcher.terminal.launcher import Terminal
from dlaunch.launcher.terminal.messages import FromNode
from dlaunch.store import net

if TYPE_CHECKING:
    from dlaunch.launcher.remote.sync.sender import SnapshotSender

_SLOW_LOGIN, _REMINDER = 3.0, 25.0
_SAMPLE_PERIOD = 4.0
_FDS_PER_HOST = 8
# For a node that has heard how the job ends. An ssh whose output nobody reads would never end.
_LAST_PATIENCE = FAILURE_GRACE + FLUSH_PATIENCE


class SshLauncher:
    """`request` has its token, job id and number of nodes. `for_node` makes each node's own of it."""

    def __init__(
        self,
        hosts: list[Host],
        request: LaunchRequest,
        reporter: Reporter,
        for_node: Callable[[LaunchRequest], LaunchRequest],
    ) -> None:
        self._request, self._for_node = request, for_node
        self._config = configure.choose_rendezvous(request)
        self._logins = Logins(login.RemoteShell.of(request), len(hosts))
        self._loop, self._host = asyncio.get_running_loop(), os.uname().nodename
        self._id, self._mark = os.urandom(6).hex(), new_mark()
        self._last_patience = _LAST_PATIENCE + (SAVE_TIMEOUT if request.state_dir else 0)
        self._console = Console()
        self._terminal = Terminal(self._console)
        self._recorder = Recorder.of_launcher(request, self._id) if request.record else None
        self._logs = (
            LauncherLogs(request.job_id or "", self._id, self._console, self._recorder)
            if request.detach
            else None
        )
        self._events = events.EventStream(reporter(self._console), self._recorder, self._logs)
        self._merger = EventMerger(self._id, self._host)
        self._living = [RemoteNode(host, self._console, self._hear) for host in hosts]
        self._first: RemoteNode | None = None  # set once the nodes are told to join
        self._joined: list[str] = []  # their hosts, with the spares
        self._rejoiner = Rejoiner(self._logins, self._config.join_timeout, self._console.say)
        if not (request.rejoins and (self._config.elastic or self._config.max_restarts)):
            self._rejoiner.close()
        self._outcomes: list[Outcome] = []  # as nodes told them
        self._failure: Failure | None = None  # the first that we saw, for when no node tells any
        self._tasks = Tasks(lambda error: self._events.publish(events.Notice(f"warning: {error!r}")))
        self._stopped = asyncio.Event()
        self._sync: SnapshotSender | None = None
        self._stdin: stdin.StdinSender | None = None

    async def run(self) -> Outcome:
        handle_signals(self._stop, self._pass_on, self._refuse_suspension)
        if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < _FDS_PER_HOST * len(self._living):
            net.raise_file_limit()  # only then, since a local node's ranks inherit it
        self._repeat(0, self._config.heartbeat_interval, self._send_heartbeats)
        self._repeat(_SAMPLE_PERIOD, _SAMPLE_PERIOD, self._sample)
        if self._request.sync:
            await first_of(self._take_snapshot(), self._stopped.wait())
        self._repeat(_SLOW_LOGIN, _REMINDER, self._name_slow_logins)
        self._loop.call_later(self._config.join_timeout, self._give_up_logins)
        await first_of(self._find_local_hosts(), self._stopped.wait())
        # A health check, whose ranks show nothing, reads nothing either.
        if stdin.has_input() and not self._living[0].is_local and self._request.output != SILENT:
            self._stdin = stdin.StdinSender()
            self._tasks.start(self._stdin.run())
        if not self._failure:
            await asyncio.gather(*[self._run_host(node, self._request_for(node)) for node in self._living])
        self._terminal.close()
        if self._sync:
            self._tasks.cancel()  # which may still be sending, or taking a snapshot
            self._sync.close()
        outcome = root_cause.job_outcome(self._outcomes or [Outcome(self._failure, self._merger.attempt + 1)])
        outcome = self._recorder.with_hint(outcome) if self._recorder else outcome
        self._sample()
        self._events.publish(events.JobEnded(self._request.job_id or "", outcome))
        if self._logs:
            await self._logs.close()
        if self._recorder:
            await in_thread(self._recorder.close)
        if outcome.cause is None:
            await first_of(self._console.flush(None), self._stopped.wait())
        await self._console.flush(FLUSH_PATIENCE)
        return outcome

    def _repeat(self, first: float, period: float, call: Callable[[], None]) -> None:
        self._loop.call_later(first, call)
        self._loop.call_later(first, self._repeat, period, period, call)

    # Starting

    async def _take_snapshot(self) -> None:
        from dlaunch.launcher.remote.sync.sender import SnapshotSender

        try:
            sync = SnapshotSender(self._request, self._id, self._tasks, self._console.say)
            await sync.begin()
            self._sync = sync
        except (RequestError, OSError) as error:
            message, _, hint = str(error).partition("\n")
            self._failure = Failure(
                "startup", message, launch.failed_start(error).exit_code, self._host, hint=hint
            )

    async def _find_local_hosts(self) -> None:
        async def find(node: RemoteNode) -> None:
            node.is_local = await in_thread(lambda: login.is_this_machine(node.host))

        await asyncio.gather(*map(find, self._living))

    def _request_for(self, node: RemoteNode) -> NodeRequest:
        inherits_stdin = node.is_local and node is self._living[0] and not os.isatty(0)
        return NodeRequest(
            version=VERSION,
            mark=self._mark,
            launch=self._for_node(node_settings.request(self._request, node, self._living)),
            node_id=node.id,
            launch_id=self._id,
            folder=WorkingFolder.current().path,
            env=node_settings.variables(self._request, node, self._living),
            sync=self._sync.plan_for(node) if self._sync else None,
            over_ssh=not node.is_local,
            loopback_only=node.is_local and all(other.is_local for other in self._living),
            stdin=os.dup(0) if inherits_stdin else -1,
            sends_stdin=self._stdin is not None,
            terminal=self._terminal.info,
        )

    def _late(self) -> list[RemoteNode]:
        return [node for node in self._living if not node.ready and not node.is_hung_up]

    def _name_slow_logins(self) -> None:
        late = {node.host.login: bool(self._sync) and node.answered.is_set() for node in self._late()}
        for what, is_syncing in (("the login to", False), ("the snapshot to reach", True)):
            if hosts := [host for host in late if late[host] == is_syncing]:
                self._events.publish(events.LoginsPending(f"waiting for {what} {formatting.some(hosts)}"))

    def _give_up_logins(self) -> None:
        why = f"no answer within --join-timeout {formatting.duration(self._config.join_timeout)}"
        for node in self._late():
            hint = f"Check that `{self._logins.shell.name} {node.host.login} true` ends by itself."
            if self._sync and node.answered.is_set():
                hint = "The snapshot has not reached it. Raise --join-timeout, or have git ignore more."
            node.hang_up(node.start_failure(why, hint=hint, code=EXIT_TIMEOUT))

    def _join_when_ready(self) -> None:
        if self._first or self._failure or not all(node.ready for node in self._living):
            return
        first = self._first = self._living[0]
        self._joined = [node.host.name for node in self._living]
        if self._sync:
            self._sync.announce_start()
        self._events.publish(events.NodesStarted(self._joined[: self._config.max_nodes]))
        for index, node in enumerate(self._living):
            node.node_rank = index if index < self._config.max_nodes else None
            self._join(node)
        if not self._request.store:
            self._tasks.start(self._locate_store(node_settings.store_route(first, None)))

    def _join(self, node: RemoteNode) -> None:
        assert self._first
        self._terminal.add(node)
        hosts, route = self._joined[: self._config.max_nodes], node_settings.store_route(self._first, node)
        node.send(Command(JoinCommand(node.node_rank, hosts, len(self._joined), route)))

    async def _locate_store(self, route: StoreRoute) -> None:
        self._events.publish(events.StoreLocated(await in_thread(route.url)))

    # Relaying

    def _send_heartbeats(self) -> None:
        for node in [*self._living, *self._rejoiner.pending]:
            node.send(None)

    def _hear(self, node: RemoteNode, message: NodeNews) -> None:
        if isinstance(message, FromNode):
            self._terminal.hear(node, message)
            if self._stdin and message.kind == "stdin":
                self._stdin.send_to(node.send_stdin)
        elif isinstance(message, StdinTaken):
            assert self._stdin, "only chunks that we sent are taken"
            self._stdin.chunk_was_taken()
        elif isinstance(message, Ready) and self._rejoiner.admit(node):
            self._console.say(f"{node.host.login} is back, and joins the job again")
            self._living.append(node)
            self._join(node)
        elif isinstance(message, SyncMessage):
            assert self._sync, "only a node that was given a snapshot speaks of one"
            self._sync.hear(node, message)
        elif isinstance(message, Ready):
            self._join_when_ready()
        elif event := self._merger.merge(node.id, node.attempt, message):
            self._events.publish(event)
            if isinstance(event, events.AttemptStarted):  # so that the record no longer says that we wait
                self._sample()

    def _sample(self) -> None:
        self._events.publish(self._merger.sample())

    def _pass_on(self, signum: int) -> None:
        for node in self._living if self._first else ():
            node.send(Command(signal=signum))

    def _refuse_suspension(self, _: int) -> None:
        self._console.say("a job on listed hosts cannot be suspended; Ctrl-C stops it")

    def _stop(self, signum: int) -> None:
        if not self._stopped.is_set():
            self._failure = stopped_by(signum, self._host)
        self._stopped.set()
        self._rejoiner.close()
        for node in self._living:
            node.send(Command(stop=Signalled(signum, self._host, whole_job=True)))
            self._loop.call_later(
                self._config.grace + self._last_patience if self._first else 0, node.hang_up
            )

    # A node's end

    async def _run_host(self, node: RemoteNode, request: NodeRequest) -> None:
        """Until the host is out of the job for good."""
        failure = await self._logins.run(node, request)
        while lost := self._on_end(node, failure):
            if not (ended := await self._rejoiner.run(node, request)):
                self._tell_others(dataclasses.replace(lost, may_return=False))
                return
            node, failure = ended

    def _on_end(self, node: RemoteNode, failure: Failure | None) -> NodeGone | None:
        """Returns what the other nodes were told, if the host may come back."""
        self._living.remove(node)
        self._terminal.remove(node)
        gone = None
        if self._first is None:
            self._on_failed_start(failure)
        elif node.outcome and node.outcome.whole_job:
            self._on_verdict(node.outcome)
        elif failure and not any(outcome.whole_job for outcome in self._outcomes):
            gone = self._on_departure(node, failure)
        if not self._living:  # a node that came back would begin the job anew
            self._rejoiner.close()
        return gone if gone and gone.may_return else None

    def _on_failed_start(self, failure: Failure | None) -> None:
        if failure is None or self._failure:
            return
        if len(self._living) >= self._config.min_nodes:
            self._events.publish(events.HostFailed(failure))
            self._join_when_ready()
            return
        self._failure = failure
        for node in self._living:
            node.hang_up()

    def _on_departure(self, node: RemoteNode, failure: Failure) -> NodeGone:
        """It left, or was lost, without the job's verdict."""
        served_store = node is self._first and not self._request.store
        if node.outcome:
            self._outcomes.append(node.outcome)
        elif served_store:  # the others may have lost the store before they hear why
            self._outcomes.append(Outcome(with_store(failure), self._merger.attempt + 1))
        self._failure = self._failure or failure
        if node.attempt < 0 and failure.kind != "stopped" and len(self._living) >= self._config.min_nodes:
            self._events.publish(events.HostFailed(failure))
        lost_store = node.outcome and node.outcome.cause and node.outcome.cause.kind == "store-lost"
        if served_store or (lost_store and len(self._newcomers()) == len(self._living)):
            self._end_rejoining()
        may_return = self._rejoiner.will_try(node, failure)
        gone = NodeGone(node.id, dataclasses.replace(failure, retry=True), served_store, may_return)
        self._tell_others(gone)
        for other in self._living:
            other.hang_up_if_frozen(self._config.node_timeout)
        return gone

    def _tell_others(self, gone: NodeGone) -> None:
        for node in self._living:
            node.send(Command(gone=gone))

    def _newcomers(self) -> list[RemoteNode]:
        """Nodes that came back, and may never have reached the job."""
        return [node for node in self._living if node.is_successor and node.attempt < 0]

    def _end_rejoining(self) -> None:
        """The job is over. Newcomers would wait for it, or begin it anew."""
        self._rejoiner.close()
        for node in self._newcomers():
            node.send(Command(stop=Signalled(signal.SIGTERM, self._host)))

    def _on_verdict(self, outcome: Outcome) -> None:
        was_known = any(known.whole_job for known in self._outcomes)
        self._outcomes.append(outcome)
        if was_known:
            return
        self._end_rejoining()
        for node in self._living:
            node.hang_up_if_frozen(self._config.node_timeout)
            # After a success, what its ranks left may take the grace, and output may wait for its reader.
            if outcome.cause or node.attempt < 0:
                self._loop.call_later(
                    self._last_patience if node.attempt >= 0 else _LAST_PATIENCE, node.hang_up
                )
