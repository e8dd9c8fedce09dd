"""The suite on the MPI engine alone, for an MPI that its own mpiexec starts: foreign_mpi.py FOLDER"""

import sys

import suite
from harness import run_checks
from kinds import NumPy
from mpi4py import MPI

from dlaunch.collectives.mpi_style.wrapping import operations_on

checks = {name: check for name, check in vars(suite).items() if "groups" not in name}
run_checks(checks, operations_on(MPI.COMM_WORLD, "suite"), sys.argv[1], "numpy", NumPy())
print("passed on", MPI.get_vendor()[0])
