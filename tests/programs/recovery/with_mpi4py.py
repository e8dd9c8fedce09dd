from mpi4py import MPI

# isort: split
from fail_twice import fail_twice

fail_twice(lambda: MPI.COMM_WORLD.allreduce(1))
MPI.Finalize()
