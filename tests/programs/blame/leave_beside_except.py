"""Rank 2 leaves rank 1 in an all-reduce. Rank 0 has closed its groups and works inside an `except` block."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, pair = dist.get_rank(), dist.new_group([1, 2])
dist.barrier()
if rank == 0:
    try:
        open("no-checkpoint-yet").close()
    except FileNotFoundError:
        dist.destroy_process_group()
        time.sleep(600)
elif rank == 1:
    dist.all_reduce(torch.ones(1), group=pair)
