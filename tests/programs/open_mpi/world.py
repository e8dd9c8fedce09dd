"""Prints what MPI and the environment say of the job. It does not name the variables, as a library might."""

import os
import socket

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
names = ["_".join(["OMPI", "COMM", "WORLD", name]) for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
node = world.Split_type(MPI.COMM_TYPE_SHARED)
assert [int(os.environ[name]) for name in names] == [world.rank, world.size, node.rank, node.size]
assert MPI.Get_processor_name() == socket.gethostname().partition(".")[0]
total = np.full(100_000, world.rank + 1)
world.Allreduce(MPI.IN_PLACE, total)
vendor, version = MPI.get_vendor()
print(f"{vendor} {version[0]}: sum {total[-1]} of {world.size}")
