"""Prints the errors of dlaunch's groups in a world of gloo's."""

import contextlib
import datetime

import torch
import torch.distributed as dist

import dlaunch.torch


def refusal(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except dlaunch.DlaunchError as error:
        print(error)


dist.init_process_group("gloo")
rank = dist.get_rank()
refusal(dist.new_group, [0, 1], backend="dlaunch")
group = dist.new_group(backend="dlaunch")
refusal(dist.all_reduce, torch.ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM, group)
refusal(dist.all_reduce, torch.ones(2, 3) if rank else torch.ones(3, 2), group=group)
# Through the dispatcher, gloo's calls are still compared, and ours only once.
with torch.profiler.profile() if rank else contextlib.nullcontext():
    dist.all_reduce(torch.ones(1), group=group)
try:
    dist.broadcast(torch.ones(4 + bool(rank)), 0)
except RuntimeError as error:
    print("gloo:", error)
# Either form of a call will do.
if rank:
    dist.reduce_scatter(torch.ones(1), list(torch.ones(3, 1)), group=group)
else:
    dist.reduce_scatter_tensor(torch.ones(1), torch.ones(3), group=group)
if rank == 0:
    refusal(dist.new_group, [0, 2], datetime.timedelta(seconds=0.1), "dlaunch")
