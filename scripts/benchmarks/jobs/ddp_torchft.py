"""ddp_torchft.py REPLICA REPLICAS: the job of ddp_checkpoint.py, as one of torchft's replicas, without end.

A step that lacks a replica counts for the part of the batch that it had.
"""

import json
import os
import sys
import time
from datetime import timedelta

import torch
import torchft

replica, replicas = map(int, sys.argv[1:])
torch.manual_seed(0)
plain = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(8)])
adam = torch.optim.AdamW(plain.parameters())


class Replicated(torchft.DistributedDataParallel):
    @staticmethod
    def _comm_hook(state, bucket):
        """torchft's own asserts on a future that a failed all-reduce leaves unset."""
        state.allreduce(bucket.buffer()).wait()
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done


def load(saved):
    plain.load_state_dict(saved["model"])
    adam.load_state_dict(saved["optimizer"])


manager = torchft.Manager(
    pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=2)),
    load_state_dict=load,
    state_dict=lambda: {"model": plain.state_dict(), "optimizer": adam.state_dict()},
    min_replica_size=replicas - 1,
    replica_id=f"replica_{replica}",
    hostname="127.0.0.1",
    timeout=timedelta(seconds=30),
)
model, optimizer = Replicated(manager, plain), torchft.Optimizer(manager, adam)
while True:
    before = manager.current_step()
    optimizer.zero_grad()
    model(torch.ones(4, 1024)).sum().backward()
    optimizer.step()
    if manager.current_step() > before:
        record = [replica, os.getpid(), manager.batches_committed() / replicas, time.monotonic()]
        print(f"finished {json.dumps(record)}\n", end="", flush=True)
