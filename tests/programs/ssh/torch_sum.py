"""Prints the sum of the ranks, each plus one."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(int(total))
dist.destroy_process_group()
