"""Rank 1 leaves with status 0. argv: the library, how it leaves, and what the others then do."""

import atexit
import os
import sys
import threading
import time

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
    meet = barrier_of([0, 2])
    time.sleep(LONG * (rank == 2))
    meet()
    if rank == 0:
        recv(1)
elif then == "late" and rank == 0:
    recv(1)
    recv(1)
