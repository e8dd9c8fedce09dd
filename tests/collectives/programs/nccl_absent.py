"""A rank on a GPU, with no NCCL to load."""

import numpy as np
import pretend
from harness import refused

import dlaunch

kind = pretend.install("gpu", "nccl")
x = kind.make([1], "float32")
comm = dlaunch.init()
with refused("cannot load NCCL from DLAUNCH_NCCL_LIBRARY=/absent"):
    comm.all_reduce(x)
print("sum", comm.all_reduce(np.ones(1)))
