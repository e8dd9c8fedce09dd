"""Prints whether the world, and each pair of ranks, share memory."""

import numpy as np

import dlaunch

world = dlaunch.init()
for name, comm in {"world": world, "node": world.split(world.rank // 2)}.items():
    assert comm.all_reduce(np.ones(1 << 17)).min() == comm.size
    print(name, "shares" if "shared memory" in repr(comm) else "sends")
