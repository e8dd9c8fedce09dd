"""Ranks that know each other as 0 to N-1, as far as they are on this node in one attempt.

Its methods take a rank's number in the job. The assignment, the process manager and torch's gateway know only
the world's own ranks.
"""

from __future__ import annotations

import asyncio
import dataclasses
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from dlaunch.collectives import network, ports
from dlaunch.collectives.environment import ENDPOINTS_KEY
from dlaunch.collectives.pmi.protocol import WorldAttributes
from dlaunch.launcher.agent.pmix.manager import WithPmix
from dlaunch.launcher.agent.pmix.namespace import MpiRank, Namespace, PmixHooks
from dlaunch.launcher.agent.process_manager import PmiManager, ProcessManager
from dlaunch.launcher.agent.store.store_host import StoreHost
from dlaunch.launcher.agent.store.store_relay import StoreRelay
from dlaunch.launcher.agent.store.torch_gateway import TorchGateway
from dlaunch.launcher.agent.supervision.supervisor_messages import RankGroup
from dlaunch.launcher.config import rank_env
from dlaunch.launcher.config.former_launcher import with_local_rank
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.config.program import Program
from dlaunch.launcher.config.role import RoleAddresses
from dlaunch.launcher.events import Notice
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.output import routing
from dlaunch.launcher.rank_names import is_spawned
from dlaunch.launcher.rendezvous import wire
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.launcher.tasks import Tasks, in_thread
from dlaunch.store.address import split_host_port
from dlaunch.store.retry import persist

if TYPE_CHECKING:
    from dlaunch.collectives.pmi.dynamic import DynamicRequest
    from dlaunch.launcher.binding.plan import RankBinding

_SHORTEST_ENDPOINT = len("1.1.1.1:10000,")


@dataclass(frozen=True)
class WorldServices:
    """What an attempt does for its worlds."""

    store: StoreHost
    relay: StoreRelay
    env: Mapping[str, str]  # that all ranks of the node share
    tasks: Tasks
    publish: Callable[[Notice], None]
    on_abort: Callable[[int, int], None]  # the rank's number, and its code
    on_finalize: Callable[[World], None]
    on_error: Callable[[str], None]
    serve: Callable[[int, DynamicRequest], Awaitable[str | None]]  # a rank spawns, or uses a name
    roles: Mapping[str, RoleAddresses]  # where each is, once the attempt is prepared
    rank: Callable[[int], MpiRank]  # by its number
    has_several_nodes: bool  # so even a world on one may connect to another's ranks


class World:
    facts: rank_env.AttemptFacts  # once prepared
    manager: ProcessManager | None = None
    _torch: TorchGateway | None = None

    def __init__(
        self,
        services: WorldServices,
        config: JobConfig,
        assignment: Assignment,
        role: str = "",
        offset: int = 0,
    ) -> None:
        """`config` and `assignment` are this world's, with a key prefix of its own."""
        if services.store.is_renamed:  # nor would the ranks get anywhere by that address
            config = dataclasses.replace(config, master_address="")
        self._services, self.config, self.assignment = services, config, assignment
        self.role, self.offset = role, offset
        first = offset + assignment.first_rank
        self.numbers = range(first, first + config.nproc)  # on this node
        self.bindings: dict[int, RankBinding] = {}  # by number, under --bind
        self.one_has_left = asyncio.Event()
        self.knows_other_worlds = False  # a rank has spawned, or used a name
        self._env = {**services.env, **config.role_env}
        self._key_prefix = assignment.key_prefix

    async def prepare(self, rank_ports: list[int]) -> None:
        services, assignment = self._services, self.assignment
        several_nodes = services.has_several_nodes
        self.facts = rank_env.AttemptFacts(
            store_url=services.store.url,
            **self._prefixes(),
            ports=rank_ports,
            endpoints=await self._fetch_endpoints(),
            interfaces=network.interface_variables(assignment.address, self._env) if several_nodes else {},
            roles=services.roles,
            relay_port=services.relay.port,
            relay_token=services.relay.token,
        )
        self._serve()

    def _prefixes(self) -> dict[str, Any]:
        return {
            "key_prefix": f"{wire.job_prefix(self.config.job_id)}/{self.assignment.key_prefix}",
            "shm_prefix": f"dlaunch-{self.assignment.key_prefix.replace('/', '-')}-",
        }

    def renew(self, restarts: int) -> None:
        """A rank is to start again. If it is the only one, nothing of its last start must be in its way."""
        self.assignment = dataclasses.replace(self.assignment, restarts=restarts)
        if self.assignment.world_size == 1:
            self.close()
            self.assignment = dataclasses.replace(
                self.assignment, key_prefix=f"{self._key_prefix}/{restarts}"
            )
            self.facts = dataclasses.replace(self.facts, **self._prefixes())
            self._serve()

    def _serve(self) -> None:
        services, assignment, facts = self._services, self.assignment, self.facts
        self.manager = self._start_manager()
        self._torch = TorchGateway(
            self.config,
            assignment,
            services.relay,
            facts.key_prefix,
            services.publish,
            on_error=lambda error: services.on_error(f"cannot serve torch's store: {error}"),
        )

    def _start_manager(self) -> ProcessManager:
        return self._with_pmix(self._start_pmi())

    def _start_pmi(self) -> PmiManager:
        services = self._services
        return PmiManager(
            services.store.job_store.prefixed(self.assignment.key_prefix),
            self.facts.shm_prefix,
            self.assignment,
            self.config.nproc,
            services.tasks,
            attributes=self.attributes,
            serve=lambda rank, request: services.serve(self.offset + rank, request),
            on_abort=lambda rank, code: services.on_abort(self.offset + rank, code),
            on_finalize=lambda: services.on_finalize(self),
            on_error=services.on_error,
        )

    def _with_pmix(self, pmi: ProcessManager) -> ProcessManager:
        services = self._services
        hooks = PmixHooks(
            lambda rank: services.rank(self.offset + rank),
            lambda: services.on_finalize(self),
            services.on_error,
        )
        namespace = Namespace(self.config, self.assignment, self.facts.shm_prefix)
        store = services.store.job_store.prefixed(self.assignment.key_prefix)
        return WithPmix(pmi, namespace, self._env, store, services.tasks, hooks)

    async def _fetch_endpoints(self) -> str:
        return await fetch_endpoints(self._services.store, self.assignment)

    @property
    def attributes(self) -> WorldAttributes:
        """For its process manager."""
        return self.config.attributes

    @property
    def shm_prefixes(self) -> list[str]:
        return [self.facts.shm_prefix, *(self.manager.shm_prefixes if self.manager else ())]

    def obstacle(self, host: str) -> str:
        """Why its ranks cannot run here."""
        port = self.config.master_port
        if port and self.assignment.node_rank == 0 and (problem := ports.obstacle(port)):
            return f"cannot use port {port} on {host} as MASTER_PORT: {problem}; choose another --master-port"
        for number in self.numbers if self.config.spec and self.config.spec.endpoints else ():
            if problem := ports.obstacle(port := self.port(number)):
                return f"{self.role} cannot use port {port} on {host}: {problem}; choose another"
        return self.config.obstacle

    def port(self, number: int) -> int:
        """Its ROLE_PORT."""
        chosen = self.config.spec.endpoints if self.config.spec else ()
        return (
            split_host_port(chosen[number - self.offset])[1]
            if chosen
            else self.facts.ports[self.numbers.index(number)]
        )

    @property
    def is_service(self) -> bool:
        return bool(self.config.spec and self.config.spec.service)

    @property
    def has_met(self) -> bool:
        """Its ranks have formed a group, which one of them could not join again."""
        is_used = self.uses_mpi() or bool(self._torch and self._torch.is_used)
        return self.knows_other_worlds or (self.assignment.world_size > 1 and is_used)

    # Starting a rank

    def group(self) -> RankGroup:
        """For the supervisor."""
        programs = frozenset(number for number in self.numbers if not self.program(number).is_python)
        group = RankGroup(self.numbers, programs, self.role, self.offset, self.is_service)
        if not (spec := self.config.spec) or is_spawned(self):
            return group
        any_is_awaited = any(role.is_awaited for role in self.config.rendezvous.roles)
        return dataclasses.replace(
            group,
            is_awaited=spec.wait_for_port,
            waits_for_ports=any_is_awaited and not spec.wait_for_port,
            restarts_alone=spec.restart == "rank",
            # Paddle's server answers TERM with a stack and "FatalError", and saves nothing.
            needs_no_grace=bool(spec.paddle_role),
        )

    def config_of(self, number: int) -> JobConfig:
        return self.config.of_rank(number - self.offset)

    @property
    def configs(self) -> list[JobConfig]:
        """One for each program that it runs on this node."""
        return list({config.appnum: config for config in map(self.config_of, self.numbers)}.values())

    def program(self, number: int) -> Program:
        program = self.config_of(number).program
        return with_local_rank(program, self.config.local_rank_flag, self.numbers.index(number))

    def program_name(self, number: int) -> str:
        """Empty if it goes without saying."""
        return self.config_of(number).program.name if self.config.programs else ""

    def account(self, number: int) -> str:
        """What a verdict says of its program."""
        return self.program_name(number)

    def attach(self, number: int) -> tuple[dict[str, str], dict[int, int]]:
        """The rank's variables, and its descriptors as {its number: ours}, which the caller closes."""
        assert self.manager and self._torch, "the world is prepared"
        rank, config = (
            number - self.offset,
            dataclasses.replace(self.config_of(number), program=self.program(number)),
        )
        env, fds = self.manager.attach(rank)
        env |= rank_env.rank_environment(config, self.assignment, self.facts, self.numbers.index(number))
        env |= self._torch.variables(rank, config.program, self._env | config.role_env)
        return env, fds

    def route(self, number: int, stream: int) -> routing.Route:
        return routing.route(self.config, self.assignment, self.numbers.index(number), stream, self.role)

    def log_path(self, number: int) -> str:
        """Of any of its ranks, on any node."""
        return routing.log_path(self.config, self.assignment, number - self.offset, role=self.role)

    # Where a rank waits

    def uses_mpi(self) -> bool:
        return bool(self.manager and self.manager.is_used())

    def runs_mpi(self, number: int) -> bool:
        return bool(self.manager and self.manager.is_running(number - self.offset))

    def mpi_call(self, number: int) -> str:
        """MPI_Init or MPI_Finalize, if the rank now waits there for the others."""
        return self.manager.call_of(number - self.offset) if self.manager else ""

    def in_mpi_call_since(self, number: int) -> float:
        assert self.manager, "the world is prepared"
        return self.manager.waiting_since(number - self.offset)

    def joining_torch_since(self, number: int) -> float | None:
        return self._torch.joining_since(number - self.offset) if self._torch else None

    def excuse(self, number: int) -> None:
        """It has ended well. MPI_Finalize is not a Python script's own duty, so `os._exit(0)` is no fault."""
        if self.manager and self.program(number).is_python:
            self.manager.excuse(number - self.offset)

    def fault_in_leaving(self, number: int, *, script_ended: bool) -> Failure | None:
        """Of a rank that has exited with status 0."""
        return None

    def close(self) -> None:
        if self.manager:
            self.manager.close()
        if self._torch:
            self._torch.close()


async def fetch_endpoints(store: StoreHost, assignment: Assignment) -> str:
    """Of all of a world's ranks, for the environment, where only so many fit."""
    if assignment.world_size * _SHORTEST_ENDPOINT > rank_env.LONGEST_VALUE:
        return ""
    job_store, key, cancelled = store.job_store, f"{assignment.key_prefix}/{ENDPOINTS_KEY}", threading.Event()
    try:
        endpoints = await in_thread(lambda: persist(lambda: job_store.get(key), cancelled))
    finally:
        cancelled.set()
    return endpoints.decode() if len(endpoints) <= rank_env.LONGEST_VALUE else ""
