"""Rank 1 closes its connections before it saves, so its peer is the first to report."""

import time

import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 0:
    dist.barrier()
try:
    raise ValueError("bad batch")
finally:
    dist.destroy_process_group()
    time.sleep(7)
    print("saved")
