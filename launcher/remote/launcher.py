"""Starts a node on every listed host, and relays: signals and news of each other to them, their output and
events to the user. What becomes of the job is for its rendezvous to decide.

    log in everywhere ──► every node has checked the request ──► all join ──► each ends
"""

from __future__ import annotations

import asyncio
import dataclasses
import os
import resource
from collections.abc import Callable

from dlaunch.launcher import cgroups, events, formatting
from dlaunch.launcher.agent.interface import Signalled
from dlaunch.launcher.agent.signals import handle_signals
from dlaunch.launcher.agent.terminal import TerminalRelay, open_stdin
from dlaunch.launcher.commits.service import SAVE_TIMEOUT
from dlaunch.launcher.config import configure
from dlaunch.launcher.config.hostfile import Host
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import EXIT_TIMEOUT
from dlaunch.launcher.failure import root_cause
from dlaunch.launcher.failure.outcome import Failure, Outcome, stopped_by
from dlaunch.launcher.output.console import FLUSH_PATIENCE, Console
from dlaunch.launcher.output.reporter import Reporter
from dlaunch.launcher.record.recorder import Recorder
from dlaunch.launcher.remote import login
from dlaunch.launcher.remote.connection import RemoteNode
from dlaunch.launcher.remote.merge import EventMerger
from dlaunch.launcher.remote.protocol import (
    VERSION,
    Command,
    JoinCommand,
    NodeRequest,
    Ready,
    StoreRoute,
    new_mark,
)
from dlaunch.launcher.rendezvous.failures import with_store
from dlaunch.launcher.rendezvous.member import NodeGone
from dlaunch.launcher.rendezvous.messages import FAILURE_GRACE
from dlaunch.launcher.tasks import Tasks, first_of, in_thread
from dlaunch.store import net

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
        self._shell = login.RemoteShell.of(request)
        self._loop, self._host = asyncio.get_running_loop(), os.uname().nodename
        self._id, self._mark = os.urandom(6).hex(), new_mark()
        self._last_patience = _LAST_PATIENCE + (SAVE_TIMEOUT if request.state_dir else 0)
        self._console = Console()
        self._recorder = Recorder.of_launcher(request, self._id) if request.record else None
        self._events = events.EventStream(reporter(self._console), self._recorder)
        self._merger = EventMerger(self._id, self._host)
        self._living = [RemoteNode(host, self._console, self._hear) for host in hosts]
        self._first: RemoteNode | None = None  # set once the nodes are told to join
        self._outcomes: list[Outcome] = []  # as nodes told them
        self._failure: Failure | None = None  # the first that we saw, for when no node tells any
        self._tasks = Tasks(lambda error: self._events.publish(events.Notice(f"warning: {error!r}")))
        self._stopped = asyncio.Event()
        self._stdin: TerminalRelay | None = None

    async def run(self) -> Outcome:
        handle_signals(self._stop, self._pass_on, self._refuse_suspension)
        if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < _FDS_PER_HOST * len(self._living):
            net.raise_file_limit()  # only then, since a local node's ranks inherit it
        self._repeat(0, self._config.heartbeat_interval, self._send_heartbeats)
        self._repeat(_SLOW_LOGIN, _REMINDER, self._name_slow_logins)
        self._repeat(_SAMPLE_PERIOD, _SAMPLE_PERIOD, self._sample)
        self._loop.call_later(self._config.join_timeout, self._give_up_logins)
        await first_of(self._find_local_hosts(), self._stopped.wait())
        if not self._stopped.is_set():
            await asyncio.gather(*[self._run_node(node, self._request_for(node)) for node in self._living])
        if self._stdin:
            self._stdin.close()
        outcome = root_cause.job_outcome(self._outcomes or [Outcome(self._failure, self._merger.attempt + 1)])
        outcome = self._recorder.with_hint(outcome) if self._recorder else outcome
        self._sample()
        self._events.publish(events.JobEnded(self._request.job_id or "", outcome))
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

    async def _find_local_hosts(self) -> None:
        async def find(node: RemoteNode) -> None:
            node.is_local = await in_thread(lambda: login.is_this_machine(node.host))

        await asyncio.gather(*map(find, self._living))

    def _request_for(self, node: RemoteNode) -> NodeRequest:
        stdin = -1
        if node.is_local and node is self._living[0]:
            stdin, self._stdin = open_stdin(self._console, node.streams)
        own = dataclasses.replace(self._request, nproc=node.host.slots or self._request.nproc)
        own = dataclasses.replace(
            own, env=(*own.env_by_host.get(node.host.name, ()), *own.env), env_by_host={}
        )
        if own.metrics and own.metrics[1]:
            own = dataclasses.replace(
                own, metrics=(own.metrics[0], own.metrics[1] + self._place_on_host(node))
            )
        return NodeRequest(
            version=VERSION,
            mark=self._mark,
            launch=self._for_node(own),
            node_id=node.id,
            launch_id=self._id,
            folder=login.working_folder(),
            env=self._share_of_cores() if node.is_local else login.travelling(os.environ),
            over_ssh=not node.is_local,
            loopback_only=node.is_local and all(other.is_local for other in self._living),
            stdin=stdin,
            terminals=self._console.reaches_terminal,
        )

    def _place_on_host(self, node: RemoteNode) -> int:
        """How many nodes are listed before it on the same machine."""
        earlier = self._living[: self._living.index(node)]
        return sum(
            other.is_local if node.is_local else other.host.name == node.host.name for other in earlier
        )

    def _share_of_cores(self) -> dict[str, str]:
        """Each of several nodes on this machine would take the whole of it for its own."""
        here = [node.host.slots or self._request.nproc or 1 for node in self._living if node.is_local]
        if len(here) == 1 or os.environ.get("OMP_NUM_THREADS"):
            return {}
        return {"OMP_NUM_THREADS": str(max(1, cgroups.usable_cpus() // sum(here)))}

    def _late(self) -> list[RemoteNode]:
        return [node for node in self._living if not node.ready and not node.is_hung_up]

    def _name_slow_logins(self) -> None:
        if late := [node.host.login for node in self._late()]:
            self._events.publish(events.LoginsPending(f"waiting for the login to {formatting.some(late)}"))

    def _give_up_logins(self) -> None:
        why = f"no answer within --join-timeout {formatting.duration(self._config.join_timeout)}"
        for node in self._late():
            hint = f"Check that `{self._shell.name} {node.host.login} true` ends by itself."
            node.hang_up(node.start_failure(why, hint=hint, code=EXIT_TIMEOUT))

    def _join_when_ready(self) -> None:
        if self._first or self._failure or not all(node.ready for node in self._living):
            return
        first = self._first = self._living[0]
        hosts = [node.host.name for node in self._living[: self._config.max_nodes]]
        self._events.publish(events.NodesStarted(hosts))
        for index, node in enumerate(self._living):
            node_rank = index if index < len(hosts) else None
            node.send(Command(JoinCommand(node_rank, hosts, len(self._living), _route(first, node))))
        if not self._request.store:
            self._tasks.start(self._locate_store(_route(first, None)))

    async def _locate_store(self, route: StoreRoute) -> None:
        self._events.publish(events.StoreLocated(await in_thread(route.url)))

    # Relaying

    def _send_heartbeats(self) -> None:
        for node in self._living:
            node.send(None)

    def _hear(self, node: RemoteNode, message: Ready | events.Event) -> None:
        if isinstance(message, Ready):
            self._join_when_ready()
        elif event := self._merger.merge(node.id, node.attempt, message):
            self._events.publish(event)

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
        for node in self._living:
            node.send(Command(stop=Signalled(signum, self._host, whole_job=True)))
            self._loop.call_later(
                self._config.grace + self._last_patience if self._first else 0, node.hang_up
            )

    # A node's end

    async def _run_node(self, node: RemoteNode, request: NodeRequest) -> None:
        failure = await node.run(self._shell, request)
        self._living.remove(node)
        if self._first is None:
            self._on_failed_start(failure)
        elif node.outcome and node.outcome.whole_job:
            self._on_verdict(node.outcome)
        elif failure:
            self._on_departure(node, failure)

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

    def _on_departure(self, node: RemoteNode, failure: Failure) -> None:
        """It left, or was lost, without the job's verdict."""
        if any(outcome.whole_job for outcome in self._outcomes):
            return
        served_store = node is self._first and not self._request.store
        if node.outcome:
            self._outcomes.append(node.outcome)
        elif served_store:  # the others may have lost the store before they hear why
            self._outcomes.append(Outcome(with_store(failure), self._merger.attempt + 1))
        self._failure = self._failure or failure
        if node.attempt < 0 and failure.kind != "stopped" and len(self._living) >= self._config.min_nodes:
            self._events.publish(events.HostFailed(failure))
        for other in self._living:
            other.send(
                Command(gone=NodeGone(node.id, dataclasses.replace(failure, retry=True), served_store))
            )
            other.hang_up_if_frozen(self._config.node_timeout)

    def _on_verdict(self, outcome: Outcome) -> None:
        if any(known.whole_job for known in self._outcomes):
            return
        self._outcomes.append(outcome)
        for node in self._living:
            node.hang_up_if_frozen(self._config.node_timeout)
            # After a success, what its ranks left may take the grace, and output may wait for its reader.
            if outcome.cause or node.attempt < 0:
                self._loop.call_later(
                    self._last_patience if node.attempt >= 0 else _LAST_PATIENCE, node.hang_up
                )


def _route(first: RemoteNode, node: RemoteNode | None) -> StoreRoute:
    """To the store, for a node or for the launcher. An end of an ssh connection is known to work."""
    assert first.ready
    if first.is_local and (node is None or node.is_local):
        return StoreRoute("", net.LOOPBACK, first.ready.port)
    if first.is_local and node and node.ready:
        return StoreRoute(
            first.host.name, [*node.ready.ssh_addresses, os.uname().nodename][0], first.ready.port
        )
    return StoreRoute(first.host.name, [*first.ready.ssh_addresses[1:], first.host.name][0], first.ready.port)
