"""A sum in the runtime's own memory."""

import numpy as np

import dlaunch
from dlaunch.launcher.health.host.device_all_reduce import summing

comm = dlaunch.init()
with summing(comm, 60) as summed:
    assert summed(np.ones(1, np.float32)) == comm.size
print("all done")
