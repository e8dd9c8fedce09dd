"""Plays a range of a large job's nodes. Steered by scale.py, line by line.

Node 0 has a process of its own, and in it the real store, the real coordinator and the search for slow ranks.
Each node is a real member and a real relay, and sends what its agent's monitors would. No process may have
files enough for all their connections, so a node opens as many as a real one, closes all but its relay's,
and uses channels of that one in their place.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import gc
import itertools
import math
import os
import socket
import struct
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

from dlaunch.collectives.bootstrap.unified import id_makers
from dlaunch.collectives.engines.ccl import nccl
from dlaunch.launcher import cli, codec
from dlaunch.launcher.agent.store.store_host import StoreHost
from dlaunch.launcher.commits.memory import holding_of, own_name, shared_names
from dlaunch.launcher.config.job import StoreChoice
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.failure.views import NodeView, RankView
from dlaunch.launcher.rendezvous import member, member_messages, queries, wire
from dlaunch.launcher.rendezvous.clock import Clock
from dlaunch.launcher.rendezvous.commit_messages import (
    Commit,
    CommitOrder,
    CommitStatus,
    Secured,
    sources_key,
)
from dlaunch.launcher.rendezvous.coordinator_driver import CoordinatorDriver
from dlaunch.launcher.rendezvous.messages import Assignment, Halt, Node, Order, RendezvousConfig
from dlaunch.launcher.rendezvous.roles import MASTER_PORTS
from dlaunch.launcher.slow import blocks
from dlaunch.launcher.slow.judge import SlowJudge
from dlaunch.launcher.steps.ledger import Ledger, StepNews, Tally
from dlaunch.launcher.steps.work import StepWork
from dlaunch.store import connection, net
from dlaunch.store.address import split_host_port
from dlaunch.store.relay.call import Call
from dlaunch.store.relay.caller import Caller
from dlaunch.store.relay.link import Request
from dlaunch.store.relay.relay import Relay
from dlaunch.store.relay.view import RelayView
from dlaunch.store.tcp import protocol
from dlaunch.store.tcp.client import TcpBackend
from dlaunch.store.tcp.protocol import Code

JOB_ID, TOKEN, RANKS, STEPS_PER_SECOND, PATIENCE = "benchmark", "benchmark", 8, 2.0, 120
PREFIX = f"{wire.job_prefix(JOB_ID)}/"
PORTS = list(range(40000, 40000 + MASTER_PORTS + RANKS))
DESCRIPTION = {
    "settings": {f"--setting-{number}": "the same" for number in range(7)},
    "versions": {f"package{number}": "2.13.0" for number in range(8)},
    "options": {f"--option-{number}": "/data/some/value" for number in range(12)},
}
STEPS = [StepWork(step, 1, *(part / 3 for part in (1.5, 0.4, 1, 0.1, 0, 0, 1.5, 0, 0))) for step in range(64)]
WORK = blocks.summarise("", {rank: blocks.RankBlock(STEPS) for rank in range(RANKS)})
BATCH = 128
RESET_ON_CLOSE = struct.pack(
    "ii", 1, 0
)  # the least work for the store, which real nodes would spare altogether
IP_BIND_ADDRESS_NO_PORT, SOURCES = 24, itertools.cycle(range(1, 250))


def say(*words: object) -> None:
    print(*words, flush=True)


def fail(reason: object) -> None:
    print(reason, file=sys.stderr, flush=True)
    os._exit(1)


def bind_to_loopback(sock: socket.socket) -> socket.socket:
    """To one of its many addresses, since each has too few ports."""
    sock.setsockopt(socket.IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1)
    sock.bind((f"127.0.1.{next(SOURCES)}", 0))
    return sock


@functools.cache
def makers(size: int) -> set[int]:
    return set(id_makers(size, math.ceil(size / nccl.NCCL.ranks_per_id)))


class SimulatedNode:
    def __init__(self, number: int, config: RendezvousConfig, reached: Callable[[str], None]) -> None:
        self.config, self.reached, self.loop = config, reached, asyncio.get_running_loop()
        self.node = Node(
            f"{number:012x}",
            f"node{number}",
            RANKS,
            address=f"10.0.{number >> 8}.{number & 255}",
            **DESCRIPTION,
        )
        self.member = member.Member(config, self.node, PORTS, self.loop.time())
        self.timer = self.next_commit = self.loop.call_later(0, int)
        self.trains_since = math.inf
        self.commits, self.held = CommitStatus(port=PORTS[0]), {}

    def connect(self, url: str, listener: socket.socket | None = None) -> member.LeaderRecord:
        """As a real agent does, up to the election."""
        nodes = min(self.config.min_nodes, net.file_limit() // 8)  # or it would refuse the store
        host = StoreHost(StoreChoice(url, TOKEN, serves="never"), JOB_ID, listener, nodes)
        self.store, self.node = host.open(self.node)
        leader = wire.elect_in(self.store, wire.join_instance(self.store), self.node.id, None)
        if leader.leader == self.node.id:
            clock = Clock(self.config.heartbeat_interval)
            driver = CoordinatorDriver(
                self.store, self.config, self.node, leader, member_messages.Elect(), clock
            )
            threading.Thread(target=driver.run, daemon=True).start()
        return leader

    def join(self, url: str, leader: member.LeaderRecord) -> None:
        self.url, self.relay = url, Relay(url, TOKEN, has_other_nodes=True)
        self.listen(b"0")
        self.member.handle(member_messages.Connected(self.node), self.loop.time())
        self.handle(leader)

    def die(self) -> None:
        self.timer.cancel()
        self.next_commit.cancel()
        self.relay.close()

    # The agent

    def handle(self, event: member_messages.MemberInput | None = None) -> None:
        now = self.loop.time()
        if event:
            self.member.handle(event, now)
        for action in self.member.step(now):
            match action:
                case member_messages.Send(leader, status):
                    data = wire.encode(self.node, dataclasses.replace(status, steps=self.steps()))
                    self.post(
                        wire.statuses_box(leader),
                        data,
                        lambda *_: self.handle(member_messages.StatusStored()),
                    )
                case member_messages.Elect(None) if not self.member.status.run:
                    pass  # done in `connect`
                case member_messages.Start(assignment):
                    self.task = self.loop.create_task(self.start(assignment))
                case Halt():
                    self.loop.call_soon(self.halt)
                case CommitOrder():
                    self.loop.call_soon(self.obey, action)
                case member_messages.Elect() | member_messages.Finish():
                    fail(f"{self.node.host} was not meant to {action}")
        self.timer.cancel()
        self.timer = self.loop.call_at(self.member.deadline(now), self.handle)

    def post(self, box: str, data: bytes, then: Callable[..., object] = lambda *_: None) -> None:
        self.relay._link.submit(Request(Code.POST, ((PREFIX + box).encode(), data), then))

    def listen(self, cursor: bytes) -> None:
        box = (PREFIX + wire.orders_box(self.node.id)).encode()
        self.relay._link.submit(Request(Code.RECEIVE, (box, cursor), self.hear, waits=True))

    def hear(self, _: int, fields: Sequence[bytes]) -> None:
        self.listen(fields[0])
        self.relay.flush()  # in a packet of its own, as on a connection of its own
        for data in fields[1:]:
            self.handle(order) if (order := wire.decode(Order, data)) else self.answer(data)

    def answer(self, data: bytes) -> None:
        query, first = codec.loads(queries.Query, data), self.assignment.first_rank
        view = NodeView(self.node.id, self.node.host, self.assignment.attempt, "running")
        if query.kind == "work":
            view = dataclasses.replace(view, work=dataclasses.replace(WORK, host=view.host, first_rank=first))
        else:
            view.ranks.extend(
                RankView(rank, view.host, rank, "running") for rank in range(first, first + RANKS)
            )
        if query.reply_to:
            self.post(query.reply_to, codec.dumps(view))

    def steps(self) -> StepNews | None:
        if (seconds := self.loop.time() - self.trains_since) < 0:
            return None
        finished = 1 + int(seconds * STEPS_PER_SECOND)
        return StepNews(Ledger(Tally(0, "state", 0, 0, finished, seconds, STEPS_PER_SECOND)))

    def halt(self) -> None:
        self.reached("halted")
        self.next_commit.cancel()
        for rank in range(self.assignment.first_rank, self.assignment.first_rank + RANKS):
            message = "RuntimeError: Connection closed by peer"
            self.member.rank_failed(Failure("exception", message, 1, self.node.host, rank, blame="peer-gone"))
            self.handle()
        self.member.ranks_ended(PORTS)
        self.handle()

    # The ranks

    async def start(self, assignment: Assignment) -> None:
        self.assignment, self.keys = (
            assignment,
            RelayView(self.relay).prefixed(PREFIX + assignment.key_prefix),
        )
        if assignment.attempt:  # its relay is new
            visit(self.url, 1, [])
        await self.tell_next_node("ports", bytes(100))
        await self.form_group()
        if assignment.resume:
            await self.keys.multi_get([sources_key(assignment.node_rank)], PATIENCE)
        self.reached(f"ready-{assignment.attempt}-{assignment.nnodes}-{bool(assignment.resume)}")

    async def tell_next_node(self, topic: str, value: bytes) -> None:
        ours = self.assignment
        await self.keys.set(f"{topic}/{ours.node_rank}", value)
        await self.keys.multi_get([f"{topic}/{(ours.node_rank + 1) % ours.nnodes}"], PATIENCE)

    async def form_group(self) -> None:
        """As `share_through_store` does for `dlaunch.init()`."""
        if self.assignment.first_rank == 0:
            await self.keys.set("id", os.urandom(16))
        await self.meet()
        if await self.all_ranks(Code.GET, "id", lambda _: []) != [16] * RANKS:
            fail(f"{self.node.host} did not get the group's id")

    async def meet(self) -> None:
        size = self.assignment.world_size
        await self.all_ranks(Code.BARRIER, "met", lambda rank: [b"%d" % each for each in (rank, size, RANKS)])

    async def connect_devices(self) -> None:
        """As `share_several` does for NCCL."""
        first, size = self.assignment.first_rank, self.assignment.world_size
        for rank in filter(makers(size).__contains__, range(first, first + RANKS)):
            await self.keys.set(f"id/{rank}", os.urandom(nccl.ID_BYTES))
        await self.meet()
        if first == 0:
            ids = await self.keys.multi_get([f"id/{rank}" for rank in sorted(makers(size))], PATIENCE)
            await self.keys.set("ids", b"".join(ids))
        if await self.all_ranks(Code.GET, "ids", lambda _: []) != [len(makers(size)) * nccl.ID_BYTES] * RANKS:
            fail(f"{self.node.host} did not get the group's ids")
        self.reached("connected")

    async def all_ranks(self, code: int, key: str, more: Callable[[int], list[bytes]]) -> list[int]:
        """Each makes this call of the relay. Returns the sizes of their replies."""
        name, sizes, done = (
            f"{PREFIX}{self.assignment.key_prefix}/{key}".encode(),
            [],
            self.loop.create_future(),
        )

        def on_reply(answer: int, fields: Sequence[bytes]) -> None:
            if answer != Code.OK:
                fail(f"{self.node.host} waited in vain for {key}")
            sizes.append(sum(map(len, fields)))
            if len(sizes) == RANKS:
                done.set_result(None)

        callers = [Caller(self.assignment.attempt, local, RANKS) for local in range(RANKS)]
        first = self.assignment.first_rank
        for call in [Call(c, code, [name, *more(first + c.local_rank)], PATIENCE, on_reply) for c in callers]:
            self.relay.start(call)
        await done
        return sizes

    # Their State

    async def train(self) -> None:
        self.trains_since = self.loop.time()
        self.report(attempt=0)
        await self.keys.compare_set("commit-secret", None, bytes(16))
        await self.tell_next_node("commit-holder", b"10.100.100.100:40000")
        self.commit(1, 1)

    def commit(self, serial: int, interval: int) -> None:
        ours = self.assignment
        commit = Commit(serial, 1 + (serial - 1) * interval, ours.key_prefix, ours.layout, interval)
        parts = self.held[serial] = commit, shared_names(RANKS)
        for node_rank in (ours.node_rank, ours.node_rank - 1):  # its own, and then the copy
            parts[1].extend(map(own_name, commit.nodes[node_rank]))
            self.report()
        self.report(secured=Secured(commit, 1))

    def obey(self, order: CommitOrder) -> None:
        if order.attempt == 0 and order.stable == max(self.held, default=None) and not order.over:
            if order.stable == 1:
                self.reached("committed")
            self.held = {order.stable: self.held[order.stable]}
            seconds = max(order.interval / STEPS_PER_SECOND, 1)
            self.next_commit = self.loop.call_later(seconds, self.commit, order.stable + 1, order.interval)

    def report(self, **changes: object) -> None:
        holdings = [holding_of(commit, names, on_disk=False) for commit, names in self.held.values()]
        self.commits = dataclasses.replace(self.commits, holdings=holdings, **changes)
        self.handle(self.commits)


def join_all(url: str, nodes: list[SimulatedNode]) -> Iterator[None]:
    """The first connects by the real code. The others make the same requests, a batch at a time."""
    with mock.patch.object(TcpBackend, "_request", autospec=True, side_effect=TcpBackend._request) as spy:
        leader = nodes[0].connect(url)
    requests = [call.args[1:3] for call in spy.call_args_list]
    for first in range(0, len(nodes), BATCH):
        batch = nodes[first : first + BATCH]
        visit(url, len(batch), requests)  # the connection that sends
        visit(url, len(batch), [])  # the one that listens
        for node in batch:
            node.join(url, leader)
        yield


def visit(url: str, count: int, requests: Sequence[tuple[int, Sequence[bytes]]]) -> None:
    """So many clients log in and make these requests, all at once, and then hang up."""
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(socket.socket()) for _ in range(count)]
        for client in clients:
            bind_to_loopback(client).setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
            client.connect(split_host_port(url.removeprefix("tcp://")))
            client.sendall(protocol.greeting())
        for client in clients:
            challenge = client.recv(1024).removeprefix(protocol.greeting())
            instance, theirs, _ = protocol.Parser().sole_frame(challenge)[2]
            ours, session = os.urandom(protocol.NONCE_BYTES), os.urandom(protocol.NONCE_BYTES)
            proof = protocol.proof(TOKEN, b"client", instance, theirs, ours, session)
            client.sendall(*protocol.encode(Code.PROOF, 0, (ours, session, proof)))
        for number, (code, fields) in enumerate([*requests, (0, ())], 1):
            [frame] = protocol.encode(code, number, [b"0", *fields] if code in protocol.WAITING else fields)
            for client in clients:
                client.recv(1024) or fail("the store has hung up")
                if code:
                    client.sendall(frame)


def look_for_slow_ranks(node: SimulatedNode) -> None:
    """One round of agent/monitors/slow_monitor.py."""
    node_ids = wire.read_state(node.store).nodes_of()
    views = queries.ask(node.store, node_ids, queries.Query("work", steps=(0, len(STEPS))))
    if len(views) < len(node_ids) or SlowJudge().observe([view.work for view in views.values()], 1):
        fail(f"{len(views)} of {len(node_ids)} nodes have told of their steps, or were called slow")


async def play(url: str, total: int, numbers: range) -> None:
    """Says each milestone once all its living nodes have reached it."""
    loop, counts = asyncio.get_running_loop(), Counter[str]()
    loop.set_exception_handler(lambda _, context: fail(repr(context.get("exception") or context)))

    def reached(milestone: str) -> None:
        counts[milestone] += 1
        if counts[milestone] == len(nodes):
            say(milestone)

    config = RendezvousConfig(total - 1, total, max_restarts=1, last_call=10)
    nodes = [SimulatedNode(number, config, reached) for number in numbers]
    if url:
        gc.disable()  # it would go through thousands of nodes, where a real process has one
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # real nodes take no core from the store
        say("started")
    else:
        gc.set_threshold(cli._COLLECT_AFTER)
        listener = net.listen(net.LOOPBACK, 0)
        url = f"tcp://{net.LOOPBACK}:{listener.getsockname()[1]}"
        nodes[0].join(url, nodes[0].connect(url, listener))
        say(url)
    while command := (await asyncio.to_thread(sys.stdin.readline)).strip():
        if command == "join":
            for _ in join_all(url, nodes):
                await asyncio.sleep(0)
        elif command == "connect":
            for node in nodes:
                node.task = loop.create_task(node.connect_devices())
        elif command == "train":
            for node in nodes:
                node.task = loop.create_task(node.train())
        elif command == "judge":
            await asyncio.to_thread(look_for_slow_ranks, nodes[0])
            say("judged")
        elif command == "die":
            nodes.pop().die()


if __name__ == "__main__":
    net.raise_file_limit()
    configure = connection.configure_socket
    connection.configure_socket = lambda sock: configure(bind_to_loopback(sock))
    address, size, first, end = sys.argv[1:]
    asyncio.run(play(address, int(size), range(int(first), int(end))))
