"""Serves PMIx to one world's ranks on this node. Their fences cross nodes through the store."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Mapping

from dlaunch.collectives.pmi.server import INIT
from dlaunch.launcher.agent.pmix.client import Client
from dlaunch.launcher.agent.pmix.host import HostProcess
from dlaunch.launcher.agent.pmix.namespace import Namespace, PmixHooks
from dlaunch.launcher.agent.process_manager import NodeExchange, ProcessManager
from dlaunch.launcher.child_channel import ChildMessage
from dlaunch.launcher.tasks import Tasks, in_thread
from dlaunch.store import Store, StoreError, StoreUnavailable, net

_GREETING_PATIENCE = 60.0
# While ranks wait for the host, it is asked this often whether it still works, and may miss this many turns.
_PING_PERIOD, _MOST_MISSED = 3.0, 10
_DEATH_PATIENCE = 1.0  # for news of the host's end, which explains more
_FDS_PER_RANK = 16
_REFUSED = {
    "spawn": (
        "MPI_Comm_spawn",
        "Start all processes at once: for MPIPoolExecutor, run the script with `-m mpi4py.futures`.",
    ),
    "publish": ("MPI_Publish_name, MPI_Comm_accept or MPI_Comm_connect", ""),
    "lookup": ("MPI_Lookup_name", ""),
    "unpublish": ("MPI_Unpublish_name", ""),
}
_ONE_MPI = "A world needs one MPI: compile with the other's mpicc, or name mpi4py's in MPI4PY_LIBMPI."
_ELSEWHERE = "It works on MPICH's family (`pip install mpich`), and under Open MPI's own mpirun."


class PmixService:
    def __init__(
        self,
        listener: socket.socket,
        pmi: ProcessManager,
        namespace: Namespace,
        env: Mapping[str, str],
        store: Store,
        tasks: Tasks,
        hooks: PmixHooks,
    ) -> None:
        self._listener, self._namespace, self._env = listener, namespace, env
        self._pmi, self._tasks, self._hooks = pmi, tasks, hooks
        self._exchange = NodeExchange(store.prefixed("pmix"), namespace.assignment)
        self._loop = asyncio.get_running_loop()
        self._host: HostProcess | None = None
        self._port = 0  # the host's, once it is ready
        self._is_ready = asyncio.Event()
        self._missed, self._has_given_up = 0, False
        self._clients: dict[int, Client] = {}  # the last of each rank
        self._open: set[Client] = set()
        self._last_words: dict[int, list[str]] = {}  # by rank: those that it may have yet to print
        self._excused: set[int] = set()
        net.raise_file_limit(_FDS_PER_RANK * len(namespace.ranks))
        listener.setblocking(False)
        self._loop.add_reader(listener, self._accept)

    def is_used(self) -> bool:
        return bool(self._clients)

    def is_running(self, rank: int) -> bool:
        return rank in self._clients and self._clients[rank].is_connected

    def call_of(self, rank: int) -> str:
        return self._clients[rank].call

    def waiting_since(self, rank: int) -> float:
        return self._clients[rank].since

    def excuse(self, rank: int) -> None:
        if (client := self._clients.get(rank)) and not client.has_finalized:
            self._excused.add(rank)
            for other in self._clients.values():
                client.follow(other)
            if len(self._excused) == len(self._namespace.ranks) < self._namespace.size:
                self._tasks.start(self._pass_all_fences())

    def close(self) -> None:
        self._exchange.cancelled.set()
        for client in list(self._open):
            self._dismiss(client)
        if host := self._host:
            self._host = None
            host.close()

    # The ranks

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            sock = self._listener.accept()[0]
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._tasks.start(self._serve(sock))

    async def _serve(self, sock: socket.socket) -> None:
        client, rank = Client(*await asyncio.open_connection(sock=sock)), None
        self._open.add(client)
        with contextlib.suppress(asyncio.TimeoutError):
            rank = await asyncio.wait_for(client.greet(self._namespace.name), _GREETING_PATIENCE)
        if rank is None:
            self._dismiss(client)
        elif rank in self._namespace.ranks and not self.is_running(rank):
            await self._relay(rank, client)
        else:  # a rank's children inherit its variables, but while its MPI runs they may not start another
            await client.refuse()
            self._dismiss(client)

    async def _relay(self, rank: int, client: Client) -> None:
        is_first, self._clients[rank] = not self._clients, client
        if is_first:
            self._tasks.start(self._run_host(rank))
        await self._is_ready.wait()
        if client.is_connected:  # else it has grown impatient, and calls again
            await client.relay(self._port, self._on_finalize)
        if client.has_finalized:
            self._dismiss(client)
        elif client.is_connected:
            await asyncio.sleep(_DEATH_PATIENCE)
            self._give_up(f"has hung up on rank {rank}")

    def _on_finalize(self, client: Client) -> None:
        for rank in self._excused:
            self._clients[rank].follow(client)
        self._hooks.on_finalize()

    def _dismiss(self, client: Client) -> None:
        client.hang_up()
        client.leave_server()
        self._open.discard(client)

    # The host

    async def _run_host(self, rank: int) -> None:
        try:
            self._host = host = HostProcess(self._namespace, self._env, self._hooks.rank(rank).pid)
        except OSError as error:
            self._hooks.on_error(f"cannot serve Open MPI: {error}")
            return
        self._tasks.start(self._watch(host))
        async for message in host.messages():
            self._missed = 0
            self._hear(host, message)
        if self._host:
            self._give_up(host.how_it_ended())

    async def _watch(self, host: HostProcess) -> None:
        """It counts turns and not seconds, since the whole job may be suspended."""
        while self._host and self._missed <= _MOST_MISSED:
            await asyncio.sleep(_PING_PERIOD)
            if waiting := [rank for rank in self._clients if self.is_running(rank) and self.call_of(rank)]:
                self._refuse_two_mpis(waiting[0])
                self._missed += 1
                host.send({"do": "ping"})
        self._give_up("does not answer")

    def _refuse_two_mpis(self, rank: int) -> None:
        """Each would wait for the other's ranks for ever."""
        others = [other for other in self._namespace.ranks if self._pmi.call_of(other) == INIT]
        if others and self.call_of(rank) == INIT:
            what = f"has started Open MPI, and rank {others[0]} an MPI of MPICH's family"
            self._hooks.rank(rank).refused(what, _ONE_MPI)

    def _give_up(self, problem: str) -> None:
        if self._host and not self._has_given_up:
            self._has_given_up = True
            self._hooks.on_error(f"cannot serve Open MPI: its PMIx server ({self._host.library}) {problem}")

    def _hear(self, host: HostProcess, message: ChildMessage) -> None:
        match message["event"]:
            case "ready":
                self._port = message["port"]
                self._is_ready.set()
            case "fence":
                self._tasks.start(self._pass_fence(host, message))
            case "log":
                self._last_words[message["rank"]] = "".join(message["texts"]).splitlines()
                host.send({"do": "answer", "id": message["id"], "data": ""})
            case "abort":
                rank = message["rank"]
                self._hooks.rank(rank).aborted(message["code"], self._last_words.get(rank, []))
                host.send({"do": "answer", "id": message["id"], "data": ""})
            case "refused":
                call, advice = _REFUSED[message["call"]]
                what = f"called {call}, which dlaunch does not serve on Open MPI"
                self._hooks.rank(message["rank"]).refused(what, f"{_ELSEWHERE} {advice}".strip())

    # The other nodes

    async def _pass_fence(self, host: HostProcess, message: ChildMessage) -> None:
        if gathered := await self._all_gather(bytes.fromhex(message["data"])):
            host.send({"do": "answer", "id": message["id"], "data": b"".join(gathered).hex()})

    async def _pass_all_fences(self) -> None:
        """No rank is left here to enter those of MPI_Finalize."""
        while await self._all_gather(b""):
            pass

    async def _all_gather(self, data: bytes) -> list[bytes]:
        try:
            return await in_thread(lambda: self._exchange.all_gather(data))
        except StoreUnavailable:
            pass  # it has gone for good, which the rendezvous reports
        except StoreError as error:
            self._hooks.on_error(f"cannot pass its ranks' MPI addresses through the store: {error}")
        return []
