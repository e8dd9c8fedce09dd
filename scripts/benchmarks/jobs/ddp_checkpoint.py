"""ddp_checkpoint.py STEPS EVERY FOLDER: an ordinary DDP job with 96 MiB of state, as written for torchrun."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

# isort: split
from own_device import take_torch_device

steps, every, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
device, backend = take_torch_device()
dist.init_process_group(backend)
torch.manual_seed(0)
layers = [torch.nn.Linear(1024, 1024) for _ in range(8)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
optimizer = torch.optim.AdamW(model.parameters())
first, saving = 0, 0.0
if (folder / "checkpoint.pt").exists():
    saved = torch.load(folder / "checkpoint.pt", map_location="cpu")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = saved["step"]
for step in range(first, steps):
    optimizer.zero_grad()
    model(torch.ones(4, 1024, device=device)).sum().backward()
    optimizer.step()
    layers[-1].bias.cpu()  # waits for a device
    record = [dist.get_rank(), os.getpid(), step + 1, time.monotonic(), saving]
    print(f"finished {json.dumps(record)}\n", end="", flush=True)
    if (step + 1) % every == 0 and dist.get_rank() == 0:
        began = time.monotonic()
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
        torch.save(saved, folder / "draft.pt")
        os.replace(folder / "draft.pt", folder / "checkpoint.pt")
        saving = time.monotonic() - began
dist.destroy_process_group()
