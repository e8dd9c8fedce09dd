"""Rank 3 leaves the others in an all-reduce, in the way that argv[1] names."""

import atexit
import os
import sys
import time

import psutil
import torch
import torch.distributed as dist


def outlive(pids):
    while any(map(psutil.pid_exists, pids)):
        time.sleep(0.01)


dist.init_process_group("gloo")
pids = [None] * dist.get_world_size()
dist.all_gather_object(pids, os.getpid())
dist.barrier()
if dist.get_rank() != 3:
    # On a busy machine torch's teardown can outlast the time that the cause is waited for.
    atexit.register(os._exit, 1)
    dist.all_reduce(torch.ones(1))
elif sys.argv[1] == "slow exit":
    atexit.register(outlive, pids[:3])
    atexit.register(dist.destroy_process_group)
    _ = 1 / 0
elif sys.argv[1] == "late exception":
    dist.destroy_process_group()
    outlive(pids[:3])
    _ = 1 / 0
elif sys.argv[1] == "stuck in finally":
    try:
        _ = 1 / 0
    finally:
        dist.destroy_process_group()
        time.sleep(600)
