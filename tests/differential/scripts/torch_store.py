"""Every operation of the store behind `init_process_group`, in 3 ranks. Then rank 0 leaves early."""

import os
import time
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

SHORT = timedelta(milliseconds=50)
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
shared = dist.distributed_c10d._get_default_store()
store = shared._underlying_non_prefix_store


def show(*words):
    os.write(1, f"result: {' '.join(map(str, words))}\n".encode())


def outcome(name, *arguments):
    try:
        return getattr(store, name)(*arguments)
    except dist.DistError as error:
        return type(error).__name__


def one_client():
    odd, long = "../é %41#\0", "long/" * 1000
    steps = [
        *[("set", "a", "1"), ("set", "a", b"\0\xff"), ("get", "a"), ("add", "n", 5), ("add", "n", -7)],
        *[("get", "n"), ("compare_set", "c", "x", "y"), ("check", ["c"]), ("compare_set", "c", "", "y")],
        *[("compare_set", "c", "x", "z"), ("compare_set", "c", "", "z"), ("compare_set", "c", "y", "")],
        *[("compare_set", "c", "", "w"), ("append", "l", "ab"), ("append", "l", "c"), ("get", "l")],
        *[("multi_set", ["p", "q"], ["1", "2"]), ("multi_get", ["q", "p"]), ("check", ["p", "q"])],
        *[("delete_key", "p"), ("delete_key", "p"), ("check", ["p", "q"]), ("wait", ["q"])],
        *[("wait", ["q", "p"], SHORT), ("multi_get", []), ("set", "", ""), ("get", "")],
        *[("set", odd, "odd"), ("get", odd), ("set", long, "long"), ("get", long), ("check", [long + "er"])],
        *[("queue_len", "Q"), ("queue_pop", "Q", False), ("queue_push", "Q", "1"), ("queue_push", "Q", "")],
        *[("check", ["Q", "a"]), ("queue_len", "Q"), ("set", "Q", "apart"), ("queue_pop", "Q")],
        *[("delete_key", "Q"), ("wait", ["Q"]), ("queue_pop", "Q"), ("check", ["Q"]), ("wait", ["Q"], SHORT)],
        *[("barrier", "B", 1), ("get", "B"), ("barrier", "B", 3, SHORT), ("barrier", "B", 3), ("get", "B")],
        *[("check", ["exception_dump"]), ("set", "exception_dump", "1"), ("check", ["exception_dump"])],
    ]
    before, count = set(store.list_keys()), store.num_keys()
    for number, step in enumerate(steps):
        show(f"{number:02}", step[0], outcome(*step), store.num_keys() - count)
    show("keys", ascii(sorted(set(store.list_keys()) - before)))
    store.set("large", bytes(range(256)) * 20_000)
    show(type(store).__name__, store.clone().get("large") == bytes(range(256)) * 20_000)


dist.barrier()
if rank == 1:
    one_client()
dist.barrier()

# A write is seen after a barrier, whoever made it.
for turn in range(30):
    if rank == turn % size:
        shared.set("turn", str(turn))
    dist.barrier()
    assert shared.get("turn") == str(turn).encode()
    shared.append("log", "x")
    store.barrier(f"turn {turn}", size)
show("appended", len(shared.get("log")))

# Each push wakes one of those that wait.
if rank == 0:
    store.wait(["popping 1", "popping 2"])
    for item in "ab":
        time.sleep(0.2)  # or they may not wait yet, which is right too
        store.queue_push("work", item)
        store.wait([f"popped {item}"])
else:
    store.set(f"popping {rank}", "")
    store.set(f"popped {(item := store.queue_pop('work').decode())}", "")
    show("popped", item)

own = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
own.set(f"own {rank}", str(rank))
show("own client", own.get(f"own {(rank + 1) % size}"))
shared.set(f"pid {rank}", str(os.getpid()))
dist.barrier()

if rank > 0:
    first = int(shared.get("pid 0"))
    while psutil.pid_exists(first):
        time.sleep(0.02)
    value = torch.ones(1)
    dist.all_reduce(value, group=dist.new_group([1, 2], use_local_synchronization=True))
    show("without rank 0", value.item())
dist.destroy_process_group()  # or a thread of gloo's may abort the exit
