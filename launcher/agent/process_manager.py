"""The agent as MPI's process manager, through which the ranks find each other."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import socket
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Protocol

from dlaunch.collectives.pmi.exchange import PmiExchange
from dlaunch.collectives.pmi.protocol import WorldAttributes, segment_prefixes
from dlaunch.collectives.pmi.server import PmiHooks, PmiServer
from dlaunch.launcher.child.channel import PMI_FD
from dlaunch.launcher.config import rank_env
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.launcher.tasks import Tasks, in_thread
from dlaunch.store import Store, StoreError, StoreTimeout, StoreUnavailable
from dlaunch.store.retry import persist

if TYPE_CHECKING:
    from dlaunch.collectives.pmi.dynamic import DynamicRequest

_EXCHANGE_WAIT = 5.0


class ProcessManager(Protocol):
    """For one attempt's ranks on this node."""

    shm_prefixes: list[str]  # how the names of its MPI's files in /dev/shm begin

    def attach(self, rank: int) -> tuple[dict[str, str], dict[int, int]]:
        """The rank's variables, and its descriptors as {its number: ours}, which the caller closes."""

    def is_used(self) -> bool:
        """Has any rank begun to start MPI?"""

    def is_running(self, rank: int) -> bool:
        """Has this one, and not yet ended it?"""

    def call_of(self, rank: int) -> str:
        """MPI_Init or MPI_Finalize, if the rank now waits there for the others."""

    def waiting_since(self, rank: int) -> float:
        """In that call."""

    def excuse(self, rank: int) -> None:
        """It has ended well. Let the others finalize without it."""

    def close(self) -> None: ...


class NodeExchange:
    """An all-gather of one value from each node, through the attempt's part of the store."""

    def __init__(self, store: Store, assignment: Assignment) -> None:
        self._store, self._assignment = store, assignment
        self._rounds = itertools.count(1)
        self.cancelled = threading.Event()

    def all_gather(self, value: bytes) -> list[bytes]:
        """It blocks as long as the slowest node takes to get here; the stall monitor covers that."""
        number = next(self._rounds)
        keys = [f"gather/{number}/{node_rank}" for node_rank in range(self._assignment.nnodes)]
        persist(lambda: self._store.set(keys[self._assignment.node_rank], value), self.cancelled)
        while not self.cancelled.is_set():
            with contextlib.suppress(StoreTimeout):
                return persist(lambda: self._store.multi_get(keys, timeout=_EXCHANGE_WAIT), self.cancelled)
        return []


class PmiManager:
    """PMI-1, for MPICH's family. What the ranks put before a barrier, those of all nodes can get after it."""

    def __init__(
        self,
        store: Store,
        kvsname: str,
        assignment: Assignment,
        nproc: int,
        tasks: Tasks,
        *,
        attributes: WorldAttributes,
        serve: Callable[[int, DynamicRequest], Awaitable[str | None]],
        on_abort: Callable[[int, int], None],
        on_finalize: Callable[[], None],
        on_error: Callable[[str], None],
    ) -> None:
        self._assignment, self._nproc, self._on_error = assignment, nproc, on_error
        self._exchange = PmiExchange(store.prefixed("pmi"), assignment.node_rank, assignment.nnodes)
        self._exchanging, self._serve, self._tasks = asyncio.Lock(), serve, tasks
        firsts = itertools.accumulate((nodes for nodes, _ in assignment.layout), initial=0)
        blocks = [
            (first, nodes, each) for first, (nodes, each) in zip(firsts, assignment.layout, strict=False)
        ]
        hooks = PmiHooks(
            lambda put: tasks.start(self._pass_barrier(put)),
            on_abort,
            on_finalize=on_finalize,
            on_request=lambda rank, request: tasks.start(self._conclude(rank, request)),
            on_get=self._get,
        )
        self._server = PmiServer(kvsname, assignment.world_size, nproc, blocks, hooks, attributes)
        self.shm_prefixes = segment_prefixes(kvsname)

    def attach(self, rank: int) -> tuple[dict[str, str], dict[int, int]]:
        ours, theirs = socket.socketpair()
        self._server.attach(rank, ours)
        variables = rank_env.pmi_variables(self._assignment, rank - self._assignment.first_rank, self._nproc)
        return variables, {PMI_FD: theirs.detach()}

    def is_used(self) -> bool:
        return self._server.is_used

    def is_running(self, rank: int) -> bool:
        return self._server.is_running(rank)

    def has_started(self, rank: int) -> bool:
        return self._server.has_started(rank)

    def call_of(self, rank: int) -> str:
        return self._server.call_of(rank)

    def waiting_since(self, rank: int) -> float:
        return self._server.last_heard[rank]

    def excuse(self, rank: int) -> None:
        self._server.excuse(rank)

    def close(self) -> None:
        self._exchange.cancelled.set()
        self._server.close()

    async def _conclude(self, rank: int, request: DynamicRequest) -> None:
        self._server.conclude(rank, request, await self._serve(rank, request))

    async def _pass_barrier(self, put: dict[str, str]) -> None:
        if await self._use_store(lambda: self._exchange.pass_barrier(put)):
            self._server.release()

    def _get(self, rank: int, key: str) -> None:
        if not self._exchanging.locked() and self._exchange.knows(key):
            self._server.answer_get(rank, self._exchange.value(key))
        else:
            self._tasks.start(self._fetch(rank, key))

    async def _fetch(self, rank: int, key: str) -> None:
        if await self._use_store(lambda: self._exchange.fetch(key)):
            self._server.answer_get(rank, self._exchange.value(key))

    async def _use_store(self, call: Callable[[], None]) -> bool:
        """One at a time, so that ranks which ask for the same find it fetched."""
        try:
            async with self._exchanging:
                await in_thread(call)
        except StoreUnavailable:
            return False  # it has gone for good, which the rendezvous reports; or the attempt has ended
        except StoreError as error:
            self._on_error(f"cannot pass its ranks' MPI addresses through the store: {error}")
            return False
        return True
