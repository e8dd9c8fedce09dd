"""Rank 1, on another host, ends while rank 0 still needs it. argv says how."""

import os
import sys

import torch
import torch.distributed as dist
from harness import refused

import dlaunch.torch  # noqa: F401
from dlaunch.collectives import shutdown
from dlaunch.collectives.external import departures

shutdown.GRACE_SECONDS = departures.SETTLE_SECONDS = 0.3
dist.init_process_group("dlaunch")
second, third = dist.new_group(), dist.new_group()
dist.all_reduce(torch.ones(1))
if dist.get_rank() == 1:
    dist.send(torch.tensor([7]), 0)
    if sys.argv[1] == "killed":
        os.kill(os.getpid(), 9)
    sys.exit()

if sys.argv[1] == "exits":  # this one is under way by then
    with refused("all_reduce failed", "rank 1 has ended"):
        dist.all_reduce(torch.ones(1), group=second)
for source in (1, None):
    with refused("recv from", "rank 1 has ended"):
        dist.recv(torch.tensor([0]), source, tag=source or 2)
dist.recv(x := torch.tensor([0]), 1)
assert x.item() == 7
with refused("send to", "rank 1 has ended"):
    dist.send(x, 1)
with refused("Rank 1 failed to pass monitoredBarrier"):
    dist.monitored_barrier()
with refused("barrier failed", "rank 1 has ended"):
    dist.barrier(third, async_op=True).wait()
print("all checks passed")
sys.exit(3)  # after a success, torchrun would wait 300 s for a node that has failed
