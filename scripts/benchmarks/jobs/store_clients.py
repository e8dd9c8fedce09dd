"""Clients of the stores that store_speed.py names, as a JSON object of addresses. Prints seconds as JSON.

With one client it times gets. With more, each is a thread with a connection to every store, and it times
rounds of an id broadcast and a barrier. dlaunch's clients go through real relays, one for each node.

Once all are connected it says so, and waits for a line. It stays connected until its input ends.
"""

from __future__ import annotations

import asyncio
import datetime
import gc
import hashlib
import json
import multiprocessing
import os
import socket
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import redis
from agents import RANKS_PER_NODE
from torch.distributed import TCPStore

from dlaunch.store import Store, connect
from dlaunch.store.net import LOOPBACK, listen
from dlaunch.store.relay.caller import RelayAccess
from dlaunch.store.relay.client import connect_through
from dlaunch.store.relay.relay import Relay
from dlaunch.store.relay.server import RelayServer

GETS = 2000
TIMED_ROUNDS = 2
ROUNDS = TIMED_ROUNDS + 2  # a turn's first and last overlap with other stores' turns
PATIENCE = 240


async def start_relay(url: str, listener: socket.socket) -> None:
    RelayServer(Relay(url, "", has_other_nodes=True), listener, "token")


def serve_relays(url: str, listeners: list[socket.socket]) -> None:
    loop = asyncio.new_event_loop()
    for listener in listeners:
        loop.run_until_complete(start_relay(url, listener))
    loop.run_forever()


class Dlaunch:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.publish, self.fetch = self.store.set, self.store.get

    def barrier(self, name: str, rank: int, size: int) -> None:
        self.store.barrier(name, rank, size)


class Torch:
    def __init__(self, port: str) -> None:
        self.store: Any = TCPStore("127.0.0.1", int(port), timeout=datetime.timedelta(seconds=PATIENCE))
        self.publish, self.fetch = self.store.set, self.store.get

    def barrier(self, name: str, rank: int, size: int) -> None:
        self.store.barrier(name, size)


class Redis:
    """A GET cannot wait, so what others wait for is an entry in a stream."""

    def __init__(self, url: str) -> None:
        self.store: Any = redis.Redis.from_url(url, single_connection_client=True, socket_timeout=PATIENCE)

    def publish(self, key: str, value: bytes) -> None:
        self.store.xadd(key, {"value": value})

    def fetch(self, key: str) -> bytes:
        [(_, [(_, entry)])] = self.store.xread({key: 0}, block=0)
        return bytes(entry[b"value"])

    def barrier(self, name: str, rank: int, size: int) -> None:
        if self.store.incr(name) == size:
            self.publish(f"{name}/open", b"")
        else:
            self.fetch(f"{name}/open")


Client = Dlaunch | Torch | Redis
KINDS = ("dlaunch", "TCPStore", "Redis")


def connect_all(addresses: dict[str, str], ranks: range, size: int) -> list[dict[str, Client]]:
    """Their nodes' relays share one more process, which ends with this one."""
    url, listeners = addresses["dlaunch"], {first: listen(LOOPBACK, 0) for first in ranks[::RANKS_PER_NODE]}
    parent_lives, held = os.pipe()
    if not os.fork():
        os.close(held)
        threading.Thread(target=serve_relays, args=(url, [*listeners.values()]), daemon=True).start()
        os.read(parent_lives, 1)
        os._exit(0)

    def connect_rank(rank: int) -> Store:
        first = rank - rank % RANKS_PER_NODE
        port, local_size = listeners[first].getsockname()[1], min(RANKS_PER_NODE, size - first)
        store = connect_through(RelayAccess(port, 0, rank - first, local_size, first, size), "token", url, "")
        if rank == first:
            store.delete("the relay connects in the background")
        return store

    return [
        {
            "dlaunch": Dlaunch(connect_rank(rank)),
            "TCPStore": Torch(addresses["TCPStore"]),
            "Redis": Redis(addresses["Redis"]),
        }
        for rank in ranks
    ]


def await_start() -> None:
    print("connected", flush=True)
    sys.stdin.readline()


def group_id(key: str) -> bytes:
    return hashlib.shake_128(key.encode()).digest(128)  # the size of NCCL's


def turns(repeats: int, names: Sequence[str] = KINDS) -> list[str]:
    """In a rotating order, so that drift hits all alike."""
    return [names[(turn + place) % len(names)] for turn in range(repeats) for place in range(len(names))]


def time_gets(store: Any) -> float:
    value = group_id("id")
    store.set("id", value)
    start = time.perf_counter()
    for _ in range(GETS):
        if store.get("id") != value:
            sys.exit(f"{store} returned a wrong value")
    return (time.perf_counter() - start) / GETS


def play(clients: dict[str, Client], rank: int, size: int, ids: list[list[tuple[str, bytes]]]) -> list[Any]:
    """For each turn, when this client left each of its rounds."""
    ends = []
    for name, rounds in zip(turns(len(ids) // len(KINDS)), ids, strict=True):
        client, times = clients[name], []
        for key, value in rounds:
            if rank == 0:
                client.publish(key, value)
            elif client.fetch(key) != value:
                raise ValueError(f"{name} gave client {rank} a wrong id")
            client.barrier(key + "/met", rank, size)
            times.append(time.monotonic())
        ends.append(times)
    return ends


def host(addresses: dict[str, str], ranks: range, size: int, repeats: int, pipe: Connection) -> None:
    keys = [[f"{turn}/{step}" for step in range(ROUNDS)] for turn in range(repeats * len(KINDS))]
    ids = [[(key, group_id(key)) for key in rounds] for rounds in keys]
    clients = connect_all(addresses, ranks, size)
    pipe.send(None)
    pipe.recv()
    with ThreadPoolExecutor(len(ranks)) as pool:
        pipe.send(list(pool.map(lambda own, rank: play(own, rank, size, ids), clients, ranks)))
    time.sleep(PATIENCE)  # connected, while the servers' memory is read


def time_rounds(addresses: dict[str, str], size: int, per_process: int, repeats: int) -> list[float]:
    context, pipes = multiprocessing.get_context("fork"), []  # torch takes seconds to import
    for first in range(0, size, per_process):
        ours, theirs = context.Pipe()
        ranks = range(first, min(first + per_process, size))
        context.Process(target=host, args=(addresses, ranks, size, repeats, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()
    await_start()
    for pipe in pipes:
        pipe.send(None)
    players = [player for pipe in pipes for player in pipe.recv()]
    last_out = [[max(ends) for ends in zip(*turn, strict=True)] for turn in zip(*players, strict=True)]
    return [(ends[TIMED_ROUNDS] - ends[0]) / TIMED_ROUNDS for ends in last_out]


def main() -> None:
    addresses = json.loads(sys.argv[1])
    size, per_process, repeats = map(int, sys.argv[2:])
    gc.freeze()  # or a collection, in whichever turn, walks all that torch has imported
    # Each thread stands for a process. One that waits for the GIL would wake every 5 ms to ask for it,
    # and with thousands of them that costs more than any store does.
    sys.setswitchinterval(1)
    if size == 1:
        (clients,) = connect_all(addresses, range(1), 1)
        clients["direct"] = Dlaunch(connect(addresses["dlaunch"], token=""))
        await_start()
        timed = [(name, time_gets(clients[name].store)) for name in turns(repeats, list(clients))]
    else:
        timed = list(zip(turns(repeats), time_rounds(addresses, size, per_process, repeats), strict=True))
    print(json.dumps({"turns": timed, "rounds": repeats * ROUNDS}), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
