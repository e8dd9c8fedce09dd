import os

import torch
import torch.distributed as dist

# Under torchrun, gloo would take the host's name, which resolves to 127.0.1.1.
real = set(os.listdir("/sys/class/net")) - {"lo", "eth0", "nowhere"}
os.environ.setdefault(
    "GLOO_SOCKET_IFNAME", next(name for name in real if name.startswith(("en", "bond", "eth")))
)
dist.init_process_group("gloo")
dist.all_reduce(value := torch.tensor(1))
print(f"result: {dist.get_rank()} {os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']} {value.item()}")
dist.destroy_process_group()
