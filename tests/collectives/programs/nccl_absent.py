"""A rank on a GPU, with no NCCL to load."""

import cupy
import numpy as np
from harness import refused

import dlaunch

comm = dlaunch.init()
x = cupy.ones(1)
with refused("cannot load NCCL from DLAUNCH_NCCL_LIBRARY=/absent"):
    comm.all_reduce(x)
print("sum", comm.all_reduce(np.ones(1)))
