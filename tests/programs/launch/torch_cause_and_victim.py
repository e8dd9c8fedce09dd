import time

import torch
import torch.distributed as dist

import dlaunch


def work(x, fail):
    dist.init_process_group("gloo")
    fail = fail and dist.get_rank() == 1
    dist.barrier()
    try:
        if fail:
            raise ValueError("bad batch")
        dist.all_reduce(x)
    finally:
        dist.destroy_process_group()
        if fail:
            time.sleep(60)  # its peer fails first
    return x


print(dlaunch.launch(work, 2, (torch.ones(2), False), env={"DLAUNCH_VERBOSE": "1"}))
dlaunch.launch(work, 2, (torch.ones(2), True))
