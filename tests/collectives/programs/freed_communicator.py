"""Prints the errors of calls on a communicator that MPI has freed."""

import numpy as np
from mpi4py import MPI

import dlaunch

raw = MPI.COMM_WORLD.Dup()
comm = dlaunch.MPICommunicator(raw)
raw.Free()
for call in (comm.Barrier, lambda: comm.Allreduce(np.ones(1), np.ones(1))):
    try:
        call()
    except dlaunch.DlaunchError as error:
        print(error)
