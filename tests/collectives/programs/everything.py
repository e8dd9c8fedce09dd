"""The suite and the checks that do not depend on a kind of array, in one job: everything.py FOLDER KIND..."""

import sys

import behaviour
import disagreement
import suite
import tensors
from harness import CHECKED, run_checks
from kinds import KINDS

import dlaunch

folder, *kinds = sys.argv[1:]
comm = dlaunch.init()
for name in kinds:
    if CHECKED:
        run_checks(vars(disagreement), comm, folder, "disagreement", KINDS[name]())
    run_checks(vars(suite), comm, folder, name, KINDS[name]())
    if name != "numpy":
        run_checks(vars(tensors), comm, folder, f"{name}-tensors", KINDS[name]())
if kinds == ["numpy"]:
    if comm.size == 3:
        from dlaunch.collectives.engines import mpi

        # The paths that arrays over the real limit take, at sizes where every value can be compared.
        limit, mpi.MAX_CALL_BYTES = mpi.MAX_CALL_BYTES, 96
        run_checks(vars(suite), comm, folder, "in-pieces", KINDS["numpy"]())
        mpi.MAX_CALL_BYTES = limit
    run_checks(vars(behaviour), comm, folder, "behaviour")
    assert not {"torch", "paddle"} & set(sys.modules)
