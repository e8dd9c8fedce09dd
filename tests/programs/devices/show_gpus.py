"""Rank 0 prints each rank's host, and its GPU by the number that the host gives it."""

import os

import dlaunch
from dlaunch.collectives.device.nvidia import NVIDIA

comm = dlaunch.init()
own = "cpu" if comm.device == "cpu" else int(NVIDIA.visible(os.environ)[comm.device.index].uuid[6:8], 16)
places = comm.all_gather_object(f"{os.uname().nodename}:{own}")
if comm.rank == 0:
    print("gpus:", *places)
    print("variables:", *(f"{name}={value}" for name, value in os.environ.items() if "_PER_" in name))
