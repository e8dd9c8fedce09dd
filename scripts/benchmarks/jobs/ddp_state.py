"""ddp_state.py STEPS: the job of ddp_checkpoint.py, with a `State` in place of the checkpoint."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

import dlaunch

# isort: split
from own_device import take_torch_device

device, backend = take_torch_device()
dist.init_process_group(backend)
torch.manual_seed(0)
layers = [torch.nn.Linear(1024, 1024) for _ in range(8)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
optimizer = torch.optim.AdamW(model.parameters())
state = dlaunch.State({"model": model, "optimizer": optimizer})
for step in state.steps(int(sys.argv[1])):
    optimizer.zero_grad()
    model(torch.ones(4, 1024, device=device)).sum().backward()
    optimizer.step()
    layers[-1].bias.cpu()  # waits for a device
    record = [dist.get_rank(), os.getpid(), step + 1, time.monotonic()]
    print(f"finished {json.dumps(record)}\n", end="", flush=True)
dist.destroy_process_group()
