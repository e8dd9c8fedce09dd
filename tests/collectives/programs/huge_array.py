"""More than 2**31 elements, on the engine in argv[1]."""

import sys

import numpy as np

import dlaunch

if sys.argv[1] == "mpi":
    sys.modules["dlaunch.collectives.engines.shm.native"] = None
comm = dlaunch.init()
x = np.zeros(2**31 + 5, np.uint8)
marks = [0, 2**30 - 1, 2**30, 2**31 - 1, 2**31, 2**31 + 4]
x[marks] = np.arange(1, 7) * (comm.rank + 1)
comm.all_reduce(x, out=x)
assert x[marks].tolist() == [3, 6, 9, 12, 15, 18] and np.count_nonzero(x) == 6
x[marks] += comm.rank
comm.broadcast(x, root=1, out=x)
print(x[marks].tolist())
