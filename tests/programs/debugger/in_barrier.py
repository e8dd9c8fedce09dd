"""The last rank stops amid its steps, while the others wait in a collective."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=0.1)
for step in range(4):
    if step == 2:
        dist.breakpoint(dist.get_world_size() - 1)
    weight.sum().backward()
    dist.all_reduce(weight.grad)
    optimizer.step()
print("done")
dist.destroy_process_group()
