"""Rank 1 leaves with status 0. argv: the library, how it leaves, and what the others then do."""

import atexit
import contextlib
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

library, how, then = sys.argv[1:]
rank = int(os.environ["RANK"])
LONG = 6  # for a wrong verdict to have come

if rank == 1 and how == "before":
    sys.exit(0)

if library == "mpi4py":
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    barrier, recv = world.Barrier, lambda source: world.recv(source=source)
    send = lambda peer: world.send(1, peer)  # noqa: E731

    def barrier_of(ranks):
        return world.Create_group(world.group.Incl(ranks)).Barrier

elif library == "dlaunch":
    import numpy as np

    import dlaunch

    world = dlaunch.init()
    barrier, recv, send = world.barrier, world.recv, lambda peer: world.send(np.ones(1), peer)

    def barrier_of(ranks):
        return world.group(ranks).barrier

else:
    import torch
    import torch.distributed as dist

    import dlaunch.torch

    dist.init_process_group(library.removeprefix("torch-"))
    barrier, recv = dist.barrier, lambda source: dist.recv(torch.ones(1), source)
    send = lambda peer: dist.send(torch.ones(1), peer)  # noqa: E731

    def barrier_of(ranks):
        group = dist.new_group(ranks, use_local_synchronization=True)
        return lambda: dist.barrier(group)


barrier()
if then == "backward":
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
if then == "subgroup" and rank < 2:
    meet = barrier_of([0, 1])
if rank == 1:
    if then == "share":
        send(0)
    elif then == "late":
        threading.Timer(LONG / 2, send, [0]).start()
        atexit.register(lambda: (time.sleep(LONG / 2), send(0)))
    if how == "finalize":
        MPI.Finalize()
    os._exit(0) if how == "kill" else sys.exit(0)

if then == "barrier":
    barrier()
elif then in ("recv", "subgroup"):  # rank 2 is at work, and that is no reason to wait
    time.sleep(600) if rank else recv(1) if then == "recv" else meet()
elif then == "share":  # rank 0 waits long, but for a rank that is at work
    time.sleep(LONG * (rank == 2))
    barrier_of([0, 2])()
    if rank == 0:
        recv(1)
elif then == "late" and rank == 0:
    recv(1)
    recv(1)
elif then == "backward":
    model(torch.ones(2)).sum().backward()
elif then == "thread":
    ThreadPoolExecutor().submit(barrier).result()
elif then == "helped":  # both wait for a message, which the other's thread will send
    threading.Timer(LONG, send, [2 - rank]).start()
    world.irecv(source=2 - rank).wait()
elif then == "two-calls":  # a thread's barrier is not the main thread's call
    meet = barrier_of([0, 2])
    if rank == 0:
        threading.Timer(0.5, meet).start()
        recv(2)
    else:
        time.sleep(LONG)
        meet()
        send(0)
elif then == "timeout" and rank == 0:
    with contextlib.suppress(RuntimeError):
        dist.irecv(torch.ones(1), 1).wait(timedelta(seconds=LONG))
elif then == "transfer":  # over a slow link, in a call that does not say for whom it waits
    data = bytearray(16 << 20)
    (world.Irecv(data, 0) if rank else world.Isend(data, 2)).Wait()
