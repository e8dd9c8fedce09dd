"""Rank 0 exits during a barrier that rank 1 never enters."""

import time

import torch.distributed as dist

import dlaunch.torch  # noqa: F401
from dlaunch.collectives import shutdown

shutdown.GRACE_SECONDS = 0.2
dist.init_process_group("dlaunch")
if dist.get_rank() == 1:
    time.sleep(600)
dist.barrier(async_op=True)
