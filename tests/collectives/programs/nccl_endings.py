"""Rank 1 of two ends in the way that argv[1] names."""

import os
import sys

import cupy

import dlaunch
from dlaunch.collectives import shutdown
from dlaunch.collectives.engines.ccl import comm as ccl_comm

ending = sys.argv[1]
shutdown.GRACE_SECONDS = ccl_comm.GRACE_SECONDS = 0.1
ccl_comm.RELEASE_SECONDS = 60 if ending == "returns" else 0.2
comm = dlaunch.init()
x = comm.all_reduce(cupy.ones(1))
if ending in ("raises", "exits"):
    if comm.rank == 0:
        comm.all_reduce(x)  # so it does not destroy, which rank 1's destroy waits for
    elif ending == "raises":
        raise ValueError("the script's own")
    sys.exit(3)
if ending == "returns":  # as PyErr_Print leaves them, where an extension prints an error and goes on
    sys.last_type, sys.last_value, sys.last_traceback = ImportError, ImportError(), None
elif comm.rank == 1:
    os.environ["STAND_IN_CUDA_WORK"] = ending
    if ending == "endless":
        comm._devices.whole._comm._timeout = 0.1
