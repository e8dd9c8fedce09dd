"""Steps with a State until the file `done` exists. Rank 1 is slow, and fails once for the file `fail`."""

import os
import time

import numpy as np

import dlaunch

comm = dlaunch.init()
state = dlaunch.State({"total": np.zeros(1)}, every=5)
print("ready")
for _ in state.steps(10**6):
    time.sleep(0.04 if comm.rank == 1 else 0.02)
    if comm.rank == 1 and os.path.exists("fail"):
        os.unlink("fail")
        raise ValueError("<b>bad batch</b>")
    if comm.all_reduce(np.array([float(os.path.exists("done"))]))[0]:
        break
