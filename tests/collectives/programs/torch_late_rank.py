"""Rank 1 never comes to the backward pass, so rank 0 waits on the group's thread."""

import datetime
import sys
import threading
import time
from pathlib import Path

import dlaunch.torch  # noqa: F401

# isort: split
import torch
import torch.distributed as dist


def lose_patience():
    Path(sys.argv[1]).read_text()
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=0.5))


dist.init_process_group("dlaunch")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
loss = model(torch.ones(2)).sum()
if dist.get_rank() == 1:
    time.sleep(600)
threading.Thread(target=lose_patience).start()
loss.backward()
