"""One all-reduce over MPI, as written for mpiexec."""

import numpy as np
from mpi4py import MPI

total = np.array([MPI.COMM_WORLD.rank + 1])
MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, total)
print(f"sum={total.item()};", flush=True)
