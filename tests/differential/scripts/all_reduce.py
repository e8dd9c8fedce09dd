import os
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
value = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(value)
place = [os.environ[name] for name in ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE")]
sys.stdout.write(f"result: {' '.join(place)} sum {value.item()} {sys.argv[1:]}\n")
dist.destroy_process_group()
