"""After steps that are timed, rank 1 hangs, and in the next attempt it fails: failing.py torch|mpi4py"""

import os
import sys
import time

import dlaunch

if sys.argv[1] == "torch":
    import torch.distributed as dist

    dist.init_process_group("gloo")
else:
    from mpi4py import MPI

for step in dlaunch.State({}, every=100).steps(100):
    if step == 4 and os.environ["RANK"] == "1":
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(600)
        raise ValueError("a bad batch")
    if sys.argv[1] == "torch":
        handle = dist.barrier(async_op=True)
        handle.wait()
    else:
        MPI.COMM_WORLD.Barrier()
