"""FSDP2, with shards of unequal size, some of them empty."""

import torch
import torch.distributed as dist
from outcome import RANK, digest, maybe_die, report
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dlaunch


def whole():
    moments = [moment for own in optimizer.state.values() for moment in own.values()]
    tensors = [t.full_tensor() if hasattr(t, "placements") else t for t in (*model.parameters(), *moments)]
    return digest(tensor.detach().numpy() for tensor in tensors)


dist.init_process_group("gloo")
torch.manual_seed(0)
data = torch.randn(50, 5)
model = nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.2), nn.Linear(7, 1))
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
for module in (model[0], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
torch.manual_seed(1 + RANK)

state = dlaunch.State({"model": model, "optimizer": optimizer}, every=1)
first, restored = state.step, whole()
for step, batch in zip(state.steps(6 if first < 6 else 8), state.batches(len(data), 12), strict=False):
    model(data[batch]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    maybe_die(step)
report(first=first, restored=restored, result=whole())
dist.destroy_process_group()
