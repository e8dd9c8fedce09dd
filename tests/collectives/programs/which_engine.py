"""Prints the world and each pair of ranks, and where their memory is."""

import re
from pathlib import Path

import numpy as np

import dlaunch

world = dlaunch.init()
pair = world.split(world.rank // 2)
for comm in (world, pair):
    assert comm.all_reduce(np.ones(1 << 17)).min() == comm.size
    print(comm)
print(
    "maps", *re.findall(r"(/dev/shm/|/memfd:)dlaunch-\S*-[0-9a-f]{32} ", Path("/proc/self/maps").read_text())
)
