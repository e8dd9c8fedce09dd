"""DDP over the device's own back end, with dropout from the device's generator, and several buckets."""

import torch
import torch.distributed as dist
from torch import nn

import dlaunch

# isort: split
from outcome import RANK, digest, maybe_die, report
from own_device import take_torch_device

device, backend = take_torch_device()
dist.init_process_group(backend)
torch.manual_seed(0)
network = nn.Sequential(nn.Linear(9, 300), nn.Dropout(0.3), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 1))
model = nn.parallel.DistributedDataParallel(network.to(device), bucket_cap_mb=0.1)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
torch.manual_seed(1 + RANK)

state = dlaunch.State({"model": model, "optimizer": optimizer}, every=1)
first = state.step
for step in state.steps(6):
    optimizer.zero_grad()
    model(torch.randn(16, 9, device=device)).square().mean().backward()
    maybe_die(step)
    optimizer.step()

moments = [each["exp_avg"] for each in optimizer.state.values()]
tensors = (*network.parameters(), *moments, torch.rand(3, device=device))
report(first=first, device=str(moments[0].device), result=digest(t.numpy(force=True) for t in tensors))
dist.destroy_process_group()
