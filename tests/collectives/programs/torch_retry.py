"""Rank 0 gives up on a group before rank 1 asks for it. Then both ask."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from harness import refused

import dlaunch.torch  # noqa: F401
from dlaunch.collectives.environment import JobEnvironment
from dlaunch.store.address import split_host_port

dist.init_process_group("dlaunch")
if dist.get_rank() == 0:
    with refused("waiting for rank 1"):
        dist.new_group([0, 1], timedelta(seconds=0.2))
dist.barrier()
group = dist.new_group([0, 1], timedelta(seconds=20))
dist.all_reduce(x := torch.ones(1), group=group)
with socket.socket() as probe:
    listens = probe.connect_ex(split_host_port(JobEnvironment.current().endpoint)) == 0
print("sum", x.item(), "by", "endpoint" if listens else "store")
