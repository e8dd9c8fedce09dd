import torch
import torch.distributed as dist

# isort: split
from fail_twice import fail_twice


def total():
    x = torch.ones(1)
    dist.all_reduce(x)
    return int(x)


dist.init_process_group("gloo")
fail_twice(total)
dist.destroy_process_group()
