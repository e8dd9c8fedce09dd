"""Groups that are large by a lower standard. The rank argv[1] has an NCCL from before several ids."""

import os
import sys

import cupy

import dlaunch
from dlaunch.collectives.engines.ccl.nccl import NCCL

NCCL.ranks_per_id = 2
if os.environ["RANK"] == sys.argv[1]:
    os.environ["STAND_IN_NCCL_VERSION"] = "22200"
comm = dlaunch.init()
for ranks in (range(comm.size), [3, 1, 2], [0, 1]):
    if comm.rank in ranks:
        total = comm.group(ranks).all_reduce(cupy.asarray([comm.rank]))
        assert total.tolist() == [sum(ranks)]
