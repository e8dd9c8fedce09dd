from mpi4py import MPI

# isort: split
import scenarios

scenarios.run(MPI.COMM_WORLD, MPI.COMM_WORLD.rank)
