"""A gloo job whose last rank is killed in the first attempt. The monotonic clock is common to a machine."""

import os
import signal
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    # A job in its stride: the launcher has finished starting it, and the peers wait in a collective.
    if dist.get_rank() == dist.get_world_size() - 1:
        time.sleep(1)
        print(f"killed={time.monotonic()};", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()
print(f"recovered={time.monotonic()};sum={total.item()};", flush=True)
dist.destroy_process_group()
