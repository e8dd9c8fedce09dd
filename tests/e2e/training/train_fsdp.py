"""torch's FSDP, whose parameters are DTensors."""

import json

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(4, 2 * world), mesh=init_device_mesh("cpu", (world,)))
before = model.weight.full_tensor().flatten().tolist()

torch.manual_seed(1 + rank)
x = torch.rand(8, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()

after = model.weight.full_tensor().flatten().tolist()
result = {"rank": rank, "world": world, "shard": list(model.weight.to_local().shape)}
print(json.dumps({**result, "seen": x[:, 0].tolist(), "before": before, "after": after}))
dist.destroy_process_group()
