"""What one attempt holds on this node: its ranks' processes, their process manager and their input."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import linecache
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dlaunch.collectives import network, ports
from dlaunch.collectives.environment import ENDPOINTS_KEY
from dlaunch.collectives.pmi.server import FINALIZE
from dlaunch.launcher.agent.interface import AttemptFault, Input
from dlaunch.launcher.agent.process_manager import PmiManager, ProcessManager
from dlaunch.launcher.agent.rank import Rank
from dlaunch.launcher.agent.spawner import Spawner
from dlaunch.launcher.agent.step_monitor import StepMonitor
from dlaunch.launcher.agent.store_host import StoreHost
from dlaunch.launcher.agent.supervisor import ExitHandlersRan, RankExited, SupervisorInput
from dlaunch.launcher.agent.terminal import TerminalRelay, open_stdin
from dlaunch.launcher.agent.torch_gateway import JOIN, TorchGateway
from dlaunch.launcher.child.channel import STATE_FD
from dlaunch.launcher.commits.service import CommitService
from dlaunch.launcher.config import rank_env
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.events import AttemptStarted, Event, Notice
from dlaunch.launcher.failure.memory import OomWatch
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.output import routing
from dlaunch.launcher.output.console import STDERR, STDOUT, Console
from dlaunch.launcher.rendezvous import wire
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.launcher.tasks import Tasks, in_thread
from dlaunch.store.retry import persist

if TYPE_CHECKING:
    from dlaunch.launcher.agent.page_watch import PageWatch

_SHORTEST_ENDPOINT = len("1.1.1.1:10000,")


@dataclass(frozen=True)
class AgentServices:
    """What outlasts an attempt."""

    config: JobConfig
    host: str
    env: Mapping[str, str]  # that all ranks share
    store: StoreHost
    spawner: Spawner
    console: Console
    commits: CommitService
    post: Callable[[Input], None]  # to the agent
    publish: Callable[[Notice], None]
    steps: StepMonitor


class Attempt:
    _facts: rank_env.AttemptFacts  # once prepared
    _manager: ProcessManager | None = None
    _torch: TorchGateway | None = None

    def __init__(self, services: AgentServices, assignment: Assignment, tasks: Tasks) -> None:
        self._services, self._config = services, services.config
        if services.store.is_renamed:  # nor would the ranks get anywhere by that address
            self._config = dataclasses.replace(services.config, master_address="")
        self.tasks = tasks  # they last until all nodes' ranks have ended
        self.assignment, self.host = assignment, services.host
        self.steps = services.steps
        self.ranks: dict[int, Rank] = {}
        self.began = asyncio.get_running_loop().time()
        self.held_up = self.began  # when dlaunch itself last kept the ranks from running
        self.oom = OomWatch()
        self.page_watches: dict[int, PageWatch] = {}
        self.agent_ports: set[int] = set()  # on which the agent itself listens for this attempt
        self.is_stopping = False
        self.one_has_left = asyncio.Event()
        self._stdin: TerminalRelay | None = None
        self._error_folder = ""
        self._closed = threading.Event()
        linecache.clearcache()  # stacks quote the source, which may have been edited since the last attempt

    async def prepare(self, rank_ports: list[int]) -> None:
        services, assignment = self._services, self.assignment
        several_nodes = assignment.nnodes > 1
        self._facts = facts = rank_env.AttemptFacts(
            store_url=services.store.url,
            key_prefix=f"{wire.job_prefix(self._config.job_id)}/{assignment.key_prefix}",
            shm_prefix=f"dlaunch-{assignment.key_prefix.replace('/', '-')}-",
            ports=rank_ports,
            endpoints=await self._fetch_endpoints(),
            interfaces=network.interface_variables(assignment.address, services.env) if several_nodes else {},
        )
        await services.spawner.prepare()
        self._manager = PmiManager(
            services.store.job_store.prefixed(assignment.key_prefix),
            facts.shm_prefix,
            assignment,
            self._config.nproc,
            self.tasks,
            on_abort=lambda rank, code: self.ranks[rank].aborted(code),
            on_finalize=self._on_finalize,
            on_error=self._fail,
        )
        self._torch = TorchGateway(
            self._config,
            assignment,
            facts.store_url,
            facts.key_prefix,
            services.publish,
            on_error=lambda error: self._fail(f"cannot serve torch's store: {error}"),
        )
        services.spawner.own_shared_memory([facts.shm_prefix, *self._manager.shm_prefixes])
        self.began = self.held_up = asyncio.get_running_loop().time()

    async def _fetch_endpoints(self) -> str:
        """Paddle wants every rank's endpoint in the environment, where only so many fit."""
        if self.assignment.world_size * _SHORTEST_ENDPOINT > rank_env.LONGEST_VALUE:
            return ""
        store, key = self._services.store.job_store, f"{self.assignment.key_prefix}/{ENDPOINTS_KEY}"
        endpoints = await in_thread(lambda: persist(lambda: store.get(key), self._closed))
        return endpoints.decode() if len(endpoints) <= rank_env.LONGEST_VALUE else ""

    def announcements(self) -> Iterator[Event]:
        config, assignment, preloader = self._config, self.assignment, self._services.spawner.preloader
        preloaded, first = preloader.packages, assignment.first_rank
        yield AttemptStarted(
            config.job_id,
            assignment.attempt,
            assignment.world_size,
            assignment.nnodes,
            config.device,
            self._services.env["OMP_NUM_THREADS"],
            preloaded,
            assignment.node_rank,
            list(range(first, first + config.nproc)),
        )
        if config.device_notice:
            yield Notice(config.device_notice)
        yield from map(Notice, config.hints)
        if config.check_collectives and assignment.attempt == 0:
            yield Notice(rank_env.unchecked_calls(config))
        if preloader.problem and (config.verbose or not config.preload.auto):
            dropped = [name for name in preloader.choice.packages if name not in preloaded]
            yield Notice(f"not preloading {', '.join(dropped)}: {preloader.problem}")
        elif config.verbose:
            yield Notice(f"preloading {'stops' if preloaded else 'nothing'}: {preloader.choice.reason}")

    def obstacle(self) -> Failure | None:
        port = self._config.master_port
        if not port or self.assignment.node_rank != 0 or not (problem := ports.obstacle(port)):
            return None
        message = (
            f"cannot use port {port} on {self.host} as MASTER_PORT: {problem}; choose another --master-port"
        )
        return Failure("startup", message, EXIT_LAUNCHER, self.host, retry=False)

    def spawn(self, number: int) -> None:
        assert self._manager and self._torch, "the attempt is prepared"
        config, services, assignment = self._config, self._services, self.assignment
        local_rank = number - assignment.first_rank
        rank = self.ranks[number] = Rank(
            number, self.host, self.log_path(number), self.oom, self._hear, self.ranks, self.uses_mpi
        )
        env, fds = self._manager.attach(number)
        env |= rank_env.rank_environment(config, assignment, self._facts, local_rank)
        env |= self._torch.variables(number, services.env)
        fds[STATE_FD] = services.commits.attach(number)
        fds |= services.steps.attach(number)
        if config.error_files:
            with contextlib.suppress(OSError):  # torch then logs the exception, and the verdict has it anyway
                env["TORCHELASTIC_ERROR_FILE"] = self._error_file(rank)
        if number == 0:
            fds[0], self._stdin = open_stdin(services.console, rank.streams)
        for stream in (STDOUT, STDERR):
            route = routing.route(config, assignment, local_rank, stream)
            fds[stream] = rank.open_stream(services.console, stream, route, has_stdin=number == 0)
        if config.program.is_python:
            fds |= rank.open_monitor(services.spawner.preloader.hear)
        if rank.monitor:
            rank.monitor.mpi_call = lambda: self.mpi_call(number)
            rank.monitor.runs_mpi = lambda: bool(self._manager and self._manager.is_running(number))
            rank.monitor.on_steps = lambda batch: services.steps.hear_batch(assignment.attempt, number, batch)
        services.spawner.spawn_rank(rank, env, fds)
        for fd in fds.values():
            os.close(fd)

    def _hear(self, event: SupervisorInput) -> None:
        if isinstance(event, ExitHandlersRan):
            self.one_has_left.set()
            event = ExitHandlersRan(event.rank, self.mpi_call(event.rank) == FINALIZE)
        elif isinstance(event, RankExited) and event.failure is None:
            self.one_has_left.set()
            # MPI_Finalize is not a Python script's own duty, so `os._exit(0)` at its end is no fault.
            if self._manager and self._config.program.is_python:
                self._manager.excuse(event.rank)
        self._services.post(event)

    def _on_finalize(self) -> None:
        self.one_has_left.set()
        for number, rank in self.ranks.items():
            if rank.monitor and rank.monitor.has_retired and self.mpi_call(number) == FINALIZE:
                self._services.post(ExitHandlersRan(number, in_mpi_finalize=True))

    def _error_file(self, rank: Rank) -> str:
        """For torch's `@record`: beside the log, or in a temporary folder that stays only if it is used."""
        if rank.log:
            os.makedirs(os.path.dirname(rank.log), exist_ok=True)
            return os.path.join(os.path.dirname(rank.log), "error.json")
        import tempfile

        self._error_folder = self._error_folder or tempfile.mkdtemp(prefix="dlaunch-errors-")
        return os.path.join(self._error_folder, f"error-{rank.number}.json")

    def _fail(self, message: str) -> None:
        failure = Failure("startup", f"{self.host} {message}", EXIT_LAUNCHER, self.host)
        self._services.post(AttemptFault(failure))

    @property
    def has_started_all(self) -> bool:
        last = self.ranks.get(self.assignment.first_rank + self._config.nproc - 1)
        return bool(last and last.pid)

    def log_path(self, rank: int) -> str:
        return routing.log_path(self._config, self.assignment, rank)

    def uses_mpi(self) -> bool:
        return bool(self._manager and self._manager.is_used())

    def mpi_call(self, rank: int) -> str:
        """MPI_Init or MPI_Finalize, if the rank now waits there for the others."""
        return self._manager.call_of(rank) if self._manager else ""

    def in_mpi_call_since(self, rank: int) -> float:
        assert self._manager, "the attempt is prepared"
        return self._manager.waiting_since(rank)

    def torch_join(self, rank: int) -> tuple[str, float] | None:
        """The call in which it waits at the gateway, and since when."""
        since = self._torch.joining_since(rank) if self._torch else None
        return None if since is None else (JOIN, since)

    def release_stdin(self) -> None:
        if self._stdin:
            self._stdin.close()

    def close(self) -> None:
        self._closed.set()
        for rank in self.ranks.values():
            rank.close()
        if self._error_folder:
            with contextlib.suppress(OSError):
                os.rmdir(self._error_folder)
        if self._manager:
            self._manager.close()
        if self._torch:
            self._torch.close()
