"""Answers the ranks' requests to spawn and for names, in one attempt on this node.

The caller's node chooses the nodes of a spawn, and sends them an order. Each checks the programs and holds
ports, and all exchange the result through the store. So either all start their processes, or none does and
the caller gets an error.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hmac
import resource
import threading
from typing import Protocol

from dlaunch.collectives.pmi.dynamic import DynamicRequest, NameRequest, SpawnRequest
from dlaunch.collectives.ports import Ports
from dlaunch.launcher import codec, formatting, rank_names
from dlaunch.launcher.agent.dynamic import names, placement, spawned_world
from dlaunch.launcher.agent.dynamic.departures import POOL_WORKER
from dlaunch.launcher.agent.dynamic.spawned_world import Readiness, SpawnedWorld, SpawnOrder
from dlaunch.launcher.agent.process_manager import NodeExchange
from dlaunch.launcher.agent.processes.helpers import files_needed
from dlaunch.launcher.agent.ranks.rank import Rank
from dlaunch.launcher.agent.world import World, WorldServices
from dlaunch.launcher.child import system
from dlaunch.launcher.config.job import MAX_RANKS_PER_NODE, JobConfig
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.events import Notice
from dlaunch.launcher.rendezvous import queries, roles, wire
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.launcher.rendezvous.roles import MASTER_PORTS
from dlaunch.launcher.rendezvous.state import NodeSlot
from dlaunch.launcher.tasks import in_thread
from dlaunch.store import StoreError
from dlaunch.store.housekeeping import purge
from dlaunch.store.retry import persist

_NEEDS_TOKEN = "other hosts start programs only for a job on a tcp:// store with a token"


class RunningAttempt(Protocol):
    assignment: Assignment
    host: str
    worlds: list[World]
    ranks: dict[int, Rank]
    world_services: WorldServices
    is_stopping: bool

    async def add_world(self, world: World, rank_ports: list[int]) -> None: ...

    def drop_world(self, world: World) -> None: ...


class DynamicProcesses:
    def __init__(self, attempt: RunningAttempt, config: JobConfig, closed: threading.Event) -> None:
        self._attempt, self._config, self._closed = attempt, config, closed
        self._services, self._own = attempt.world_services, attempt.assignment.node_rank
        self._job_store = self._services.store.job_store
        self._store = self._job_store.prefixed(attempt.assignment.key_prefix)
        self._nodes: list[NodeSlot] = []
        self._promised = 0  # processes that this node is ready for, and that have no world yet
        self._said: set[str] = set()

    async def serve(self, number: int, request: DynamicRequest) -> str | None:
        """None for a failure; after a lookup, the port."""
        rank = self._attempt.ranks[number]
        rank.world.knows_other_worlds = True
        try:
            if isinstance(request, NameRequest):
                return await in_thread(lambda: names.serve(self._store, request, self._closed))
            await self._spawn(rank, request)
            return ""
        except (RequestError, StoreError) as error:
            is_spawn = isinstance(request, SpawnRequest)
            message = f"cannot {'spawn' if is_spawn else 'use the name service'}: {error}"
        # When its spawn fails, MPIPoolExecutor loses its thread, and the script waits for ever.
        if isinstance(request, SpawnRequest) and any(POOL_WORKER in each.words for each in request.commands):
            rank.cannot_go_on(message)
        else:  # MPI's own error does not say why
            self._services.publish(Notice(f"{_name(rank)} on {self._attempt.host} {message}"))
        return None

    async def obey(self, query: Query) -> None:
        """Another node's order. It starts programs, so it must be signed with the job's token."""
        token = self._config.store.token
        if token and hmac.compare_digest(
            query.proof.encode(), queries.sign(token, "spawn", query.text).encode()
        ):
            order = codec.loads(SpawnOrder, query.text.encode())
            if order.attempt == self._attempt.assignment.key_prefix:
                with contextlib.suppress(StoreError):  # the rendezvous judges the store
                    await self._take_part(order)

    # On the caller's node

    async def _spawn(self, caller: Rank, request: SpawnRequest) -> None:
        count = sum(command.count for command in request.commands)
        if request.problem or count < 1:
            raise RequestError(request.problem or "it asks for no process")
        here, token, origin = [(self._own, count)], self._config.store.token, rank_names.origin(caller.world)
        if any(map(placement.names_hosts, request.commands)):
            nodes, listed = await self._nodes_of(origin), self._config.rendezvous.expected_hosts
            folder = caller.world.program(caller.number).cwd
            shares = await in_thread(
                lambda: placement.on_named_hosts(request.commands, nodes, listed, self._own, folder)
            )
            if shares != here and not token:
                raise RequestError(_NEEDS_TOKEN)
        else:
            shares = here
            if unused := self._config.unused_hosts:
                hosts = formatting.some(list(unused))
                self._say_once(
                    f"no process is spawned on {hosts}: only a host with a rank is part of the job. "
                    "For a pool on all hosts, raise -n and run the script with `-m mpi4py.futures`"
                )
            if self._attempt.assignment.nnodes > 1:
                shares = placement.spread(count, await self._nodes_of(origin), self._own)
            if shares != here:
                if not (problem := await self._order(caller, request, shares) if token else _NEEDS_TOKEN):
                    return
                shares = here
                self._say_once(f"spawning on {self._attempt.host} alone: {problem}")
        if problem := await self._order(caller, request, shares):
            raise RequestError(problem)

    async def _order(self, caller: Rank, request: SpawnRequest, shares: placement.Shares) -> str:
        """Returns the problem, if there is one."""
        world = caller.world
        order = SpawnOrder(
            self._attempt.assignment.key_prefix,
            await in_thread(lambda: persist(lambda: self._store.add("spawns", 1), self._closed)),
            rank_names.origin(world),
            _name(caller),
            request.commands,
            request.values,
            world.program(caller.number).cwd,
            shares if self._own in dict(shares) else [*shares, (self._own, 0)],
        )
        if others := [self._nodes[index].id for index, _ in shares if index != self._own]:
            text = codec.dumps(order).decode()
            query = Query("spawn", text, proof=queries.sign(self._config.store.token, "spawn", text))
            await in_thread(
                lambda: persist(lambda: queries.tell(self._job_store, others, query), self._closed)
            )
        return await self._take_part(order)

    async def _nodes_of(self, role: str) -> list[NodeSlot]:
        """All the job's, each with the number of that role's ranks."""
        if not self._nodes:
            state = await in_thread(lambda: persist(lambda: wire.read_state(self._job_store), self._closed))
            if not state or state.key_prefix != self._attempt.assignment.key_prefix:
                raise RequestError("the attempt has ended")
            self._nodes = state.slots
        if not role:
            return self._nodes
        shapes = self._config.rendezvous.roles
        counts = roles.place(shapes, len(self._nodes))[[shape.name for shape in shapes].index(role)]
        return [dataclasses.replace(node, nproc=n) for node, n in zip(self._nodes, counts, strict=True)]

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._services.publish(Notice(text))

    # On each node of the order

    async def _take_part(self, order: SpawnOrder) -> str:
        """Returns the first node's problem, if there is one."""
        attempt, place = self._attempt, [index for index, _ in order.shares].index(self._own)
        count, config, ports, own = order.shares[place][1], None, Ports(0), Readiness()
        await self._clear_ended_worlds()
        self._promised += count
        with contextlib.ExitStack() as unless_started:
            try:
                if count:
                    config = await self._configure(order, place)
                    unless_started.callback((ports := Ports(MASTER_PORTS + count)).release)
                    own = Readiness("", attempt.assignment.address, ports.numbers)
            except (RequestError, OSError) as error:
                own = Readiness(
                    str(error) if order.shares == [(self._own, count)] else f"{attempt.host}: {error}"
                )
            try:
                nodes = await self._exchange(order, place, own)
            finally:
                self._promised -= count
            problem = next(filter(None, (node.problem for node in nodes)), "")
            if problem or config is None:
                await in_thread(lambda: self._release_keys(order))
                return problem
            unless_started.pop_all()
        if config.device_notice:
            self._services.publish(Notice(f"spawned ranks are {config.device_notice}", topic="spawned ranks"))
        world = SpawnedWorld(self._services, config, attempt.assignment, order, place, nodes, ports)
        await attempt.add_world(world, ports.numbers[MASTER_PORTS:])
        return ""

    async def _configure(self, order: SpawnOrder, place: int) -> JobConfig:
        attempt = self._attempt
        origin = next(world for world in attempt.worlds if world.role == order.origin)
        living = sum(len(world.numbers) - self._ended_in(world) for world in attempt.worlds)
        if not living:
            raise RequestError("its ranks have ended")
        total, files = living + self._promised, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if total > MAX_RANKS_PER_NODE:
            raise RequestError(f"{total} processes are over the limit of {MAX_RANKS_PER_NODE} a node")
        if files != resource.RLIM_INFINITY and files < (needed := files_needed(total)):
            raise RequestError(
                f"{total} processes need {needed} open files, but the limit is {files}; raise `ulimit -Hn`"
            )
        return await in_thread(
            lambda: spawned_world.configure(origin.config, order, place, self._services.env)
        )

    async def _exchange(self, order: SpawnOrder, place: int, own: Readiness) -> list[Readiness]:
        among = dataclasses.replace(
            self._attempt.assignment, node_rank=place, layout=[[len(order.shares), 1]]
        )
        exchange = NodeExchange(self._job_store.prefixed(f"{order.key_prefix}/ready"), among)
        exchange.cancelled = self._closed
        answers = await in_thread(lambda: exchange.all_gather(codec.dumps(own)))
        return [codec.loads(Readiness, answer) for answer in answers] or [Readiness("the attempt has ended")]

    # What an ended world leaves. It stays in `status` until the next spawn here.

    def _ended_in(self, world: World) -> int:
        ranks = self._attempt.ranks
        return sum(number in ranks and ranks[number].status is not None for number in world.numbers)

    async def _clear_ended_worlds(self) -> None:
        ended = [
            world
            for world in self._attempt.worlds
            if isinstance(world, SpawnedWorld) and self._ended_in(world) == len(world.numbers)
        ]
        if ended and not self._attempt.is_stopping:
            for world in ended:
                self._attempt.drop_world(world)
            await in_thread(lambda: self._free(ended))

    def _free(self, worlds: list[SpawnedWorld]) -> None:
        system.remove_shared_memory([prefix for world in worlds for prefix in world.shm_prefixes])
        for world in worlds:
            self._release_keys(world.order)

    def _release_keys(self, order: SpawnOrder) -> None:
        """The last of its nodes deletes them. After an outage, they go with the attempt's."""
        store = self._job_store.prefixed(order.key_prefix)
        with contextlib.suppress(StoreError):
            if store.add("released", 1) == len(order.shares):
                purge(store)


def _name(rank: Rank) -> str:
    return rank_names.RankNames.of([rank.world]).describe(rank.number)
