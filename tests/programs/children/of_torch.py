"""A rank of the dlaunch back end, with a call under way while its loader's workers and a fork come and go."""

import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import dlaunch.torch

dist.init_process_group("dlaunch")
other = dist.new_group()
x = torch.ones(1)
if dist.get_rank() == 0:
    work = dist.all_reduce(x, async_op=True)
    print("loaded", sum(DataLoader(range(4), num_workers=2)).item())
    if (child := os.fork()) == 0:
        try:
            work.wait()
        except dlaunch.DlaunchError as error:
            print("refused:", error)
        sys.exit(3)
    print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
dist.barrier(other)
(work if dist.get_rank() == 0 else dist.all_reduce(x, async_op=True)).wait()
print("sum", x.item())
