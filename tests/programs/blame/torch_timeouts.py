"""Each attempt times out in another way, while the last rank is in `prepare`. argv names the ways."""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

SHORT = timedelta(seconds=1)


def prepare():
    time.sleep(600)


def unrelated_work():
    time.sleep(600)


def impatient_group(ranks=None):
    group = dist.new_group(ranks)
    if ranks is None or rank in ranks:
        group.set_timeout(SHORT)
    return group


backend, *ways = sys.argv[1:]
if backend == "dlaunch":
    import dlaunch.torch  # noqa: F401
way = ways[int(os.environ["TORCHELASTIC_RESTART_COUNT"])]
dist.init_process_group(backend)
rank, last = dist.get_rank(), dist.get_world_size() - 1
group = impatient_group([1, last] if way.startswith("subgroup") else None)
dist.barrier()
if way == "different":
    other = impatient_group()
    if rank == last:
        dist.broadcast(torch.ones(1), 0, group=other)
elif rank == last:
    try:
        open("no-checkpoint-yet").close()
    except FileNotFoundError:
        prepare()
elif way in ("subgroup", "subgroup-handle", "subgroup-future", "handle") and rank == 0:
    unrelated_work()
elif way == "async":
    dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
elif way == "subgroup-handle":
    group.set_timeout(600 * SHORT)
    dist.all_reduce(torch.ones(1), group=group, async_op=True).wait(SHORT)
elif way == "subgroup-future":
    dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()
elif way == "monitored":
    dist.monitored_barrier(timeout=SHORT)
elif way == "handle":
    dist.irecv(torch.ones(1), last).wait(SHORT)
elif way == "store":
    dist.distributed_c10d._get_default_store().wait(["ready"], SHORT)
elif way == "new_group":
    dist.new_group(timeout=SHORT)
try:
    dist.all_reduce(torch.ones(2), group=group)
except RuntimeError as error:
    raise OSError("the step failed") from error
