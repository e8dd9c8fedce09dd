"""The agent as MPI's process manager, through which the ranks find each other."""

from __future__ import annotations

import contextlib
import itertools
import json
import socket
import threading
from collections.abc import Callable
from typing import Protocol

from dlaunch.collectives.pmi.protocol import segment_prefixes
from dlaunch.collectives.pmi.server import PmiHooks, PmiServer
from dlaunch.launcher.child.channel import PMI_FD
from dlaunch.launcher.config import rank_env
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.launcher.tasks import Tasks, in_thread
from dlaunch.store import Store, StoreError, StoreTimeout, StoreUnavailable
from dlaunch.store.retry import persist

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
        keys = [f"pmi/{number}/{node_rank}" for node_rank in range(self._assignment.nnodes)]
        persist(lambda: self._store.set(keys[self._assignment.node_rank], value), self.cancelled)
        while not self.cancelled.is_set():
            with contextlib.suppress(StoreTimeout):
                return persist(lambda: self._store.multi_get(keys, timeout=_EXCHANGE_WAIT), self.cancelled)
        return []


class PmiManager:
    """PMI-1, for MPICH's family. At each barrier, what the ranks put reaches the other nodes."""

    def __init__(
        self,
        store: Store,
        kvsname: str,
        assignment: Assignment,
        nproc: int,
        tasks: Tasks,
        *,
        on_abort: Callable[[int, int], None],
        on_finalize: Callable[[], None],
        on_error: Callable[[str], None],
    ) -> None:
        self._assignment, self._nproc, self._on_error = assignment, nproc, on_error
        self._exchange = NodeExchange(store, assignment)
        firsts = itertools.accumulate((nodes for nodes, _ in assignment.layout), initial=0)
        blocks = [
            (first, nodes, each) for first, (nodes, each) in zip(firsts, assignment.layout, strict=False)
        ]
        hooks = PmiHooks(lambda put: tasks.start(self._pass_barrier(put)), on_abort, on_finalize=on_finalize)
        self._server = PmiServer(kvsname, assignment.world_size, nproc, blocks, hooks)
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

    def call_of(self, rank: int) -> str:
        return self._server.call_of(rank)

    def waiting_since(self, rank: int) -> float:
        return self._server.last_heard[rank]

    def excuse(self, rank: int) -> None:
        self._server.excuse(rank)

    def close(self) -> None:
        self._exchange.cancelled.set()
        self._server.close()

    async def _pass_barrier(self, put: dict[str, str]) -> None:
        try:
            published = await in_thread(lambda: self._exchange.all_gather(json.dumps(put).encode()))
        except StoreUnavailable:
            return  # it has gone for good, which the rendezvous reports
        except StoreError as error:
            self._on_error(f"cannot pass its ranks' MPI addresses through the store: {error}")
            return
        self._server.release({key: value for each in published for key, value in json.loads(each).items()})
