"""rhythm.py LIBRARY STEPS: no optimizer, but a start, layers of two sizes, logging, and an evaluation."""

import sys
import time

import numpy as np

if sys.argv[1] == "dlaunch":
    import dlaunch

    comm = dlaunch.init()
    reduce, share = comm.all_reduce, comm.broadcast
elif sys.argv[1] == "torch":
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    reduce, share = (
        (lambda x: dist.all_reduce(torch.from_numpy(x))),
        (lambda x: dist.broadcast(torch.from_numpy(x), 0)),
    )
else:
    from mpi4py import MPI

    reduce, share = (lambda x: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, x)), MPI.COMM_WORLD.Bcast

layers = [np.zeros(size) for size in (8, 2, 8, 2)]
for layer in layers * 10:
    share(layer)
for step in range(int(sys.argv[2])):
    time.sleep(0.004)
    for layer in layers:
        reduce(layer)
    if step % 3 == 0:
        reduce(np.zeros(1))
for _ in range(10):
    time.sleep(0.005)
    reduce(np.zeros(1))
if sys.argv[1] == "torch":
    dist.destroy_process_group()
