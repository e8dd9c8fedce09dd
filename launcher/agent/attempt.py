"""What one attempt holds on this node: its worlds, their ranks' processes, and their input."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import linecache
import os
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from dlaunch.collectives.pmi.server import FINALIZE
from dlaunch.launcher.agent import binding
from dlaunch.launcher.agent.debugger_socket import DebuggerSocket
from dlaunch.launcher.agent.interface import AttemptFault, Input
from dlaunch.launcher.agent.processes.spawner import Spawner
from dlaunch.launcher.agent.ranks.cpu_monitor import CpuMonitor
from dlaunch.launcher.agent.ranks.rank import Rank
from dlaunch.launcher.agent.ranks.step_monitor import StepMonitor
from dlaunch.launcher.agent.store.store_host import StoreHost
from dlaunch.launcher.agent.store.store_relay import StoreRelay
from dlaunch.launcher.agent.supervision.supervisor_messages import (
    ExitHandlersRan,
    RankBound,
    RankExited,
    RankReported,
    SupervisorInput,
)
from dlaunch.launcher.agent.world import World, WorldServices, fetch_endpoints
from dlaunch.launcher.child.channel import STATE_FD
from dlaunch.launcher.commits.service import CommitService
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.config.role import RoleAddresses, endpoints_variable
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.events import Notice
from dlaunch.launcher.failure.memory import OomWatch
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.output.console import STDERR, STDOUT, Console
from dlaunch.launcher.rank_names import RankNames, is_spawned, origin
from dlaunch.launcher.rendezvous.messages import Assignment, Halt
from dlaunch.launcher.rendezvous.roles import MASTER_PORTS, RolePart, split_ports
from dlaunch.launcher.tasks import Tasks
from dlaunch.launcher.terminal.node import RankTerminals
from dlaunch.store.address import join_host_port, split_host_port

if TYPE_CHECKING:
    from dlaunch.launcher.agent.dynamic.service import DynamicProcesses
    from dlaunch.launcher.agent.ranks.page_watch import PageWatch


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
    terminals: RankTerminals
    debugger: DebuggerSocket

    @functools.cached_property
    def cpus(self) -> CpuMonitor:
        return CpuMonitor(self.env, self.publish)


class Attempt:
    """Ranks go by their numbers in the job: see rank_names.py."""

    def __init__(self, services: AgentServices, assignment: Assignment, tasks: Tasks) -> None:
        self._services, self._config = services, services.config
        self.tasks = tasks  # they last until all nodes' ranks have ended
        self.assignment, self.host = assignment, services.host
        self.steps = services.steps
        self._addresses: dict[str, RoleAddresses] = {}
        self._relay = StoreRelay(
            services.store.url,
            self._config.store.token,
            lambda error: self._fail(f"cannot relay the store: {error}"),
            has_other_nodes=assignment.nnodes > 1,
        )
        self.world_services = WorldServices(
            services.store,
            self._relay,
            services.env,
            tasks,
            services.publish,
            on_abort=lambda number, code: self.ranks[number].aborted(code),
            on_finalize=self._on_finalize,
            on_error=self._fail,
            serve=lambda number, request: self.dynamic.serve(number, request),
            roles=self._addresses,
            rank=lambda number: self.ranks[number],
            has_several_nodes=assignment.nnodes > 1,
        )
        self.worlds: list[World] = []
        self.ranks: dict[int, Rank] = {}
        self.began = asyncio.get_running_loop().time()
        self.held_up = self.began  # when dlaunch itself last kept the ranks from running
        self.oom = OomWatch()
        self.page_watches: dict[int, PageWatch] = {}
        self.agent_ports: set[int] = set()  # on which the agent itself listens for this attempt
        self.remarks: list[str] = []  # on its binding
        self.is_stopping = False
        self.halt: Halt | None = None  # the latest
        self.halted = asyncio.Event()
        self.ends_prompts = False  # see debugger/service.py
        self._error_folder = ""
        self._closed = threading.Event()
        linecache.clearcache()  # stacks quote the source, which may have been edited since the last attempt

    async def prepare(self, ports: list[int]) -> None:
        """`ports` are those that this node holds for the attempt."""
        config, assignment, spawner = self._config, self.assignment, self._services.spawner
        if not assignment.roles:
            await self.add_world(World(self.world_services, config, assignment), ports[MASTER_PORTS:])
        self._addresses |= {part.name: await self._locate(part) for part in assignment.roles}
        for part, held in zip(assignment.roles, split_ports(config.rendezvous.roles, ports), strict=True):
            if part.node_rank >= 0:
                own = assignment.of_role(part)
                role = dataclasses.replace(config.of_role(part.name), nproc=own.nproc)
                await self.add_world(
                    World(self.world_services, role, own, part.name, part.offset), held[MASTER_PORTS:]
                )
        self.remarks = binding.bind_ranks(self.worlds, self.host)
        await spawner.prepare(*(config for world in self.worlds for config in world.configs))
        self.began = self.held_up = asyncio.get_running_loop().time()

    async def _locate(self, part: RolePart) -> RoleAddresses:
        own, spec = self.assignment.of_role(part), self._config.of_role(part.name).spec
        chosen = ",".join(spec.endpoints if spec else ())
        if not (endpoints := chosen or await fetch_endpoints(self._services.store, own)):
            text = f"{endpoints_variable(part.name)} is not set: so many addresses do not fit into a variable"
            self._services.publish(Notice(f"warning: {text}"))
        host = split_host_port(chosen.partition(",")[0])[0] if chosen else part.master_address
        return RoleAddresses(own.world_size, endpoints, join_host_port(host, part.master_ports[1]))

    async def add_world(self, world: World, rank_ports: list[int]) -> None:
        """Also while the attempt runs. The supervisor then starts its ranks, unless it has halted."""
        self.worlds.append(world)
        for remark in binding.bind_ranks([world], self.host) if is_spawned(world) else ():
            self._services.publish(Notice(remark))
        await world.prepare(rank_ports)
        self._services.spawner.own_shared_memory(world.shm_prefixes)
        self._services.post(world.group())

    def drop_world(self, world: World) -> None:
        """Its ranks have ended."""
        for number in world.numbers:
            self.ranks.pop(number).close()
            self.page_watches.pop(number, None)
        self.worlds.remove(world)
        world.close()

    @functools.cached_property
    def dynamic(self) -> DynamicProcesses:
        from dlaunch.launcher.agent.dynamic.service import DynamicProcesses  # few jobs spawn

        return DynamicProcesses(self, self._config, self._closed)

    @property
    def commit_assignment(self) -> Assignment | None:
        """That of the main role, which alone may keep a State; None if it runs elsewhere."""
        main = self.worlds[0]
        return (
            None
            if main.offset
            else dataclasses.replace(main.assignment, key_prefix=self.assignment.key_prefix)
        )

    def note_halt(self, halt: Halt) -> None:
        self.halt, self.is_stopping = halt, True
        self.halted.set()
        self.ends_prompts |= halt.fenced or not (halt.after_failure or halt.completes)

    @property
    def is_complete(self) -> bool:
        """Only services are left, and they are being stopped."""
        return bool(self.halt and self.halt.completes)

    def world_of(self, number: int) -> World:
        """Of one of this node's ranks."""
        return next(world for world in self.worlds if number in world.numbers)

    @property
    def names(self) -> RankNames:
        return RankNames.of([*self.worlds, *self.assignment.roles])

    def obstacle(self) -> Failure | None:
        problem = next(filter(None, (world.obstacle(self.host) for world in self.worlds)), "")
        return Failure("startup", problem, EXIT_LAUNCHER, self.host, retry=False) if problem else None

    def spawn(self, number: int) -> None:
        services, world = self._services, self.world_of(number)
        config, program = world.config_of(number), world.program(number)
        if earlier := self.ranks.get(number):  # it starts again
            earlier.close()
            self.page_watches.pop(number, None)
        rank = self.ranks[number] = Rank(number, world, self.host, self.oom, self._hear, self.ranks)
        env, fds = world.attach(number)
        if not is_spawned(world):  # the job's commits and steps are its own ranks'
            fds[STATE_FD] = services.commits.attach(number, self._state_refusal(world))
            fds |= {} if world.is_service else services.steps.attach(number)
        variables, descriptors = services.debugger.attach(number)
        env, fds = env | variables, fds | descriptors
        if self._config.error_files:
            with contextlib.suppress(OSError):  # torch then logs the exception, and the verdict has it anyway
                env["TORCHELASTIC_ERROR_FILE"] = self._error_file(rank)
        for stream in (STDOUT, STDERR):
            route = world.route(number, stream)
            fds[stream] = rank.open_stream(services.terminals, stream, route, has_stdin=number == 0)
        env |= services.terminals.variables(rank.streams[0], has_stdin=number == 0)
        if number == 0:
            fds |= services.terminals.open_input(rank.streams)
        if program.is_python:
            fds |= rank.open_monitor(lambda report: services.spawner.preloader_of(config).hear(report))
        if rank.monitor:
            attempt = self.assignment.attempt
            rank.monitor.mpi_call = lambda: world.mpi_call(number)
            rank.monitor.runs_mpi = lambda: world.runs_mpi(number)
            if not is_spawned(world):
                rank.monitor.on_steps = lambda batch: services.steps.hear_batch(attempt, number, batch)
        services.spawner.spawn_rank(rank, config, program, env, fds, rank.binding)
        for fd in fds.values():
            os.close(fd)

    def _state_refusal(self, world: World) -> str:
        if not world.offset:
            return ""
        fix = (
            "a service cannot be that"
            if world.is_service
            else f"put the table of {world.role} first in the file"
        )
        return f"only one role of a job can keep a State, and that is {self.assignment.roles[0].name}; {fix}"

    def _hear(self, event: SupervisorInput) -> None:
        if isinstance(event, RankReported | RankExited) and event.failure and self._is_bound(event.rank):
            self._services.post(RankBound(event.rank))
        if isinstance(event, RankExited) and event.rank == 0:
            self._services.terminals.close_input()
        if isinstance(event, ExitHandlersRan):
            self._services.cpus.hear_end(self.ranks, self.ranks[event.rank])
            self._note_leaving(self.world_of(event.rank))
            event = ExitHandlersRan(event.rank, self.mpi_call(event.rank) == FINALIZE)
        elif isinstance(event, RankExited) and event.failure is None:
            self._note_leaving(world := self.world_of(event.rank))
            world.excuse(event.rank)
        self._services.post(event)

    def _note_leaving(self, world: World) -> None:
        """A spawned world is watched with the one from which it descends."""
        next(each for each in self.worlds if each.role == origin(world)).one_has_left.set()

    def _is_bound(self, number: int) -> bool:
        rank = self.ranks[number]
        has_company = rank.world.assignment.world_size > 1 and bool(rank.monitor and rank.monitor.count)
        return has_company or rank.world.has_met or (self._services.commits.is_used and not rank.world.offset)

    def _on_finalize(self, world: World) -> None:
        self._note_leaving(world)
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
        lasts = (self.ranks.get(world.numbers[-1]) for world in self.worlds)
        return all(last and last.pid for last in lasts)

    def log_path(self, failure: Failure) -> str:
        """Of its rank, on any node. Empty unless that rank's world has a part here."""
        world = next((each for each in self.worlds if each.offset == failure.offset), None)
        return world.log_path(failure.rank or 0) if world else ""

    def mpi_call(self, number: int) -> str:
        return self.ranks[number].world.mpi_call(number)

    def close(self) -> None:
        self._closed.set()
        for rank in self.ranks.values():
            rank.close()
        if self._error_folder:
            with contextlib.suppress(OSError):
                os.rmdir(self._error_folder)
        for world in self.worlds:
            world.close()
        self._relay.close()
