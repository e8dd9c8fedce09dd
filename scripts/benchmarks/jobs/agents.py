"""Plays several nodes of one rendezvous, or serves its store. Steered by rendezvous.py, line by line.

Nodes print "ready", join on a line of input, and print when the last of them had its rank, and the ranks.
They leave on the next line.
"""

from __future__ import annotations

import asyncio
import datetime
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

RANKS_PER_NODE = 8
PATIENCE = datetime.timedelta(seconds=240)


def say(*words: object) -> None:
    print(*words, flush=True)


def serve_dlaunch() -> None:
    from dlaunch.store.tcp.server import StoreServer

    server = StoreServer(socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN), "")
    server.start()
    say(f"tcp://127.0.0.1:{server.port}")
    sys.stdin.read()
    server.close()


def serve_c10d() -> None:
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    say(store.port)
    sys.stdin.read()


async def join_dlaunch(url: str, total: int, numbers: range) -> None:
    from dlaunch.launcher.rendezvous import wire
    from dlaunch.launcher.rendezvous.clock import Clock
    from dlaunch.launcher.rendezvous.member import Member
    from dlaunch.launcher.rendezvous.member_driver import MemberDriver
    from dlaunch.launcher.rendezvous.member_messages import Elect, Finish, MemberInput, Send, Start
    from dlaunch.launcher.rendezvous.messages import Node, RendezvousConfig
    from dlaunch.launcher.rendezvous.roles import MASTER_PORTS
    from dlaunch.launcher.tasks import Inbox, in_thread
    from dlaunch.store import Store, connect

    config, ports = RendezvousConfig(total, total), list(range(20000, 20000 + MASTER_PORTS + RANKS_PER_NODE))
    ranks: asyncio.Queue[int] = asyncio.Queue()
    may_leave = asyncio.Event()

    def open_store(node: Node) -> tuple[Store, Node]:
        return wire.job_store(connect(url, token="", timeout=1), "benchmark"), node

    async def take_part(number: int) -> None:
        node = Node(f"{number:08x}", f"node{number}", RANKS_PER_NODE, address="127.0.0.1")
        inbox: Inbox[MemberInput | Exception] = Inbox()
        driver, clock = MemberDriver(config, node, open_store, inbox.post), Clock(config.heartbeat_interval)
        member = Member(config, node, ports, clock.now())
        while True:
            if may_leave.is_set() and member.status.running:
                member.ranks_ended(ports)
            for action in member.step(now := clock.now()):
                if isinstance(action, Send | Elect):
                    driver.perform(action)
                elif isinstance(action, Start):
                    ranks.put_nowait(action.assignment.node_rank)
                elif isinstance(action, Finish):
                    if action.outcome.cause:
                        sys.exit(action.outcome.cause.message)
                    await in_thread(driver.close)
                    return
            if isinstance(event := await inbox.get(member.deadline(now) - now), Exception):
                sys.exit(repr(event))
            if event:
                member.handle(event, clock.now())

    connect(url, token="").close()  # imports the backend, which is no part of the rendezvous
    say("ready")
    sys.stdin.readline()
    nodes = asyncio.gather(*map(take_part, numbers))
    given = [await ranks.get() for _ in numbers]
    say(time.monotonic(), *given)
    await asyncio.to_thread(sys.stdin.readline)
    may_leave.set()
    await nodes


def join_c10d(port: int, total: int, numbers: range) -> None:
    from torch.distributed import TCPStore
    from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

    handlers = []

    def join(_: int) -> int:
        store = TCPStore("127.0.0.1", port, timeout=PATIENCE)
        backend = C10dRendezvousBackend(store, "benchmark")
        handler = DynamicRendezvousHandler.from_backend(
            "benchmark", store, backend, total, total, "127.0.0.1"
        )
        handlers.append(handler)  # alive until all have joined
        return handler.next_rendezvous().rank

    say("ready")
    sys.stdin.readline()
    with ThreadPoolExecutor(len(numbers)) as pool:
        ranks = list(pool.map(join, numbers))
    say(time.monotonic(), *ranks)
    sys.stdin.readline()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve", "dlaunch"]:
            serve_dlaunch()
        case ["serve", "c10d"]:
            serve_c10d()
        case ["dlaunch", url, total, first, end]:
            asyncio.run(join_dlaunch(url, int(total), range(int(first), int(end))))
        case ["c10d", port, total, first, end]:
            join_c10d(int(port), int(total), range(int(first), int(end)))
        case _:
            sys.exit(__doc__)
