"""FSDP2: over tensor parallelism, with copies, and with shards that are unequal or empty."""

import torch
import torch.distributed as dist
from outcome import RANK, digest, maybe_die, report
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import dlaunch


def whole():
    moments = [moment for own in optimizer.state.values() for moment in own.values()]
    tensors = [t.full_tensor() if hasattr(t, "placements") else t for t in (*model.parameters(), *moments)]
    tensors += [state["table"].full_tensor()] if state.step else []
    return digest(tensor.detach().numpy() for tensor in tensors)


dist.init_process_group("gloo")
torch.manual_seed(0)
data = torch.randn(50, 5)
model = nn.Sequential(nn.Linear(5, 12), nn.Dropout(0.2), nn.Linear(12, 7), nn.Linear(7, 1))
grid = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
parallelize_module(model[0], grid["tensor"], ColwiseParallel(output_layouts=Replicate()))
fully_shard(model[0], mesh=grid["data"])
fully_shard(model[2], mesh=grid)  # copies along the first axis
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
torch.manual_seed(1 + RANK)
table = distribute_tensor(torch.zeros(3, 5), grid, [Replicate(), Shard(1)])

state = dlaunch.State({"model": model, "optimizer": optimizer, "table": table}, every=1)
first, restored = state.step, whole()
for step, batch in zip(state.steps(6 if first < 6 else 8), state.batches(len(data), 12), strict=False):
    model(data[batch]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    state["table"] = distribute_tensor(torch.rand(3, 5), grid, [Replicate(), Shard(1)])
    maybe_die(step)
report(first=first, restored=restored, result=whole())
dist.destroy_process_group()
