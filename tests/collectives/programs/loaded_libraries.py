"""Prints the vendors' libraries and modules that an all-reduce on the host has loaded."""

import re
import sys
from pathlib import Path

import numpy as np

import dlaunch

comm = dlaunch.init()
total = comm.split(0).all_reduce(np.ones(1))
loaded = re.findall(r"lib(?:nccl|ccl|bkcl)\b", Path("/proc/self/maps").read_text())
print(comm.backend, total, loaded, [name for name in sys.modules if name.endswith(("ccl", "bkcl"))])
