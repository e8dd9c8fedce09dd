"""Rank 1 fails while rank 0's share of a checkpoint is still being written. No rank has a handler."""

import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp


class SlowWriter(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        time.sleep(5 if dist.get_rank() == 0 else 0)
        return super().write_data(plan, planner)


dist.init_process_group("gloo")
state = {f"weights{dist.get_rank()}": torch.ones(9)}
dcp.async_save(state, storage_writer=SlowWriter("checkpoint"), process_group=dist.new_group())
if dist.get_rank() == 1:
    raise ValueError("bad batch")
dist.barrier()
