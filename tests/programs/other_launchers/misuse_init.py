"""With "early", MPI starts before init(). With "absent", rank 1 never calls init()."""

import os
import sys

import dlaunch

if sys.argv[1] == "early":
    from mpi4py import MPI  # noqa: F401
elif os.environ["SLURM_PROCID"] == "1":
    sys.exit()
dlaunch.init(timeout=20 if sys.argv[1] == "early" else 1)
