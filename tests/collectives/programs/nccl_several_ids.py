"""Groups that are large by a lower standard. The rank argv[1] has an NCCL from before several ids."""

import os
import sys

import pretend

import dlaunch
from dlaunch.collectives.engines.ccl.nccl import NCCL

NCCL.ranks_per_id = 2
if os.environ["RANK"] == sys.argv[1]:
    os.environ["STANDIN_VERSION"] = "22200"
kind = pretend.install("gpu", "nccl")
comm = dlaunch.init()
for ranks in ([0, 1, 2, 3, 4], [3, 1, 2], [0, 1]):
    if comm.rank in ranks:
        total = comm.group(ranks).all_reduce(kind.make([comm.rank], "int32"))
        assert list(kind.values(total)) == [sum(ranks)]
