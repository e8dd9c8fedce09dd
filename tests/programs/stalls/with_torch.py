import torch.distributed as dist

# isort: split
import scenarios

dist.init_process_group("gloo")
scenarios.run(dist, dist.get_rank())
