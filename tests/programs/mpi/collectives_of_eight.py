import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
assert size == 8
total = np.zeros(1)
world.Allreduce(np.array([rank + 1.0]), total)
everyone = np.zeros(size, "i")
world.Allgather(np.array([rank], "i"), everyone)
mine = np.zeros(1)
world.Reduce_scatter(np.arange(8.0), mine)
half = world.Split(rank % 2, rank)
node = world.Split_type(MPI.COMM_TYPE_SHARED)
in_order = everyone.tolist() == list(range(8))
print(rank, total[0], in_order, mine[0] == 8 * rank, half.allreduce(rank), node.size)
