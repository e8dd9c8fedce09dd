"""torch's DistributedDataParallel, fed by DataLoader workers."""

import json

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
inputs = torch.arange(48.0).reshape(12, 4) / 48
data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data), num_workers=2)

network = torch.nn.Linear(4, 1)  # unseeded: DDP hands out rank 0's
drawn = network.weight.flatten().tolist()
model = DistributedDataParallel(network)
before, seen = network.weight.flatten().tolist(), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in loader:
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    seen += x[:, 0].tolist()

after = network.weight.flatten().tolist()
result = {"rank": dist.get_rank(), "world": dist.get_world_size(), "drawn": drawn}
print(json.dumps({**result, "seen": seen, "before": before, "after": after}))
dist.destroy_process_group()
