"""One all-reduce over gloo, as written for torchrun."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print(f"sum={total.item()};", flush=True)
dist.destroy_process_group()
