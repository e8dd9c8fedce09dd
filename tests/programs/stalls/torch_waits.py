"""Each rank but 0 waits for rank 0 in a call of its own, on the back end that argv[1] names."""

import sys
import time

import torch
import torch.distributed as dist
from torch.distributed import broadcast as share

import dlaunch.torch  # noqa: F401

dist.init_process_group(sys.argv[1])
rank = dist.get_rank()
pairs = {peer: dist.new_group([0, peer]) for peer in (1, 2, 3)}
if rank in (0, 3):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), process_group=pairs[3])
dist.barrier()
if rank == 0:
    time.sleep(600)
elif rank == 1:
    share(torch.ones(1), 0, group=pairs[1])
elif rank == 2:
    work = dist.all_reduce(torch.ones(3), group=pairs[2], async_op=True)
    work.wait()
elif rank == 3:
    model(torch.ones(2)).sum().backward()
else:
    dist.irecv(torch.ones(1), 0).wait()
