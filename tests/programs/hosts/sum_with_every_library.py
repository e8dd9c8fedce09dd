"""For three ranks. The arguments name the frameworks to use as well."""

import sys

import numpy as np

import dlaunch

comm = dlaunch.init()
sums = [comm.all_reduce(np.full(100_000, comm.rank + 1))[-1]]
ends = comm.group([0, 2]) if comm.rank != 1 else None
assert ends is None or ends.all_gather_object(comm.rank) == [0, 2]

from mpi4py import MPI  # noqa: E402

sums.append(MPI.COMM_WORLD.allreduce(comm.rank + 1))
assert MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size == comm.local_size

if "torch" in sys.argv:
    import torch
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    x = torch.tensor(comm.rank + 1)
    torch.distributed.all_reduce(x)
    torch.distributed.destroy_process_group()
    sums.append(x.item())
if "paddle" in sys.argv:
    import paddle
    import paddle.distributed

    paddle.distributed.init_parallel_env()
    x = paddle.to_tensor([comm.rank + 1])
    paddle.distributed.all_reduce(x)
    sums.append(x.item())
print("sums", *sums)
