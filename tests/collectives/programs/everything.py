"""The suite and the checks that do not depend on a kind of array, in one job: everything.py FOLDER KIND..."""

import os
import sys

import behaviour
import disagreement
import large_arrays
import shared_memory
import suite
import tensors
from harness import CHECKED, run_checks
from kinds import KINDS

import dlaunch
from dlaunch.collectives.engines.shm import capacity

folder, *kinds = sys.argv[1:]
if on_mpi := "WITHOUT_EXTENSION" in os.environ:
    sys.modules["dlaunch.collectives.engines.shm.native"] = None  # as after an install without a compiler
comm = dlaunch.init()
assert ("shared memory" in repr(comm)) == (comm.size > 1 and not on_mpi)
on_hosts = comm.local_size < comm.size
assert ("hosts" in repr(comm)) == on_hosts
for name in kinds:
    if CHECKED:
        run_checks(vars(disagreement), comm, folder, "disagreement", KINDS[name]())
    run_checks(vars(suite), comm, folder, name, KINDS[name]())
    if name != "numpy":
        run_checks(vars(tensors), comm, folder, f"{name}-tensors", KINDS[name]())
if kinds == ["numpy"]:
    if on_mpi:
        from dlaunch.collectives.engines import mpi

        # The paths that arrays over the real limit take, at sizes where every value can be compared.
        limit, mpi.MAX_CALL_BYTES = mpi.MAX_CALL_BYTES, 96
        run_checks(vars(suite), comm, folder, "in-pieces", KINDS["numpy"]())
        mpi.MAX_CALL_BYTES = limit
    elif comm.size > 1 and not CHECKED:
        checks = {
            name: check
            for name, check in vars(shared_memory).items()
            if not (on_hosts and "on_one_host" in name)
        }
        run_checks(checks, comm, folder, "shared-memory")
        run_checks(vars(large_arrays), comm, folder, "large")
    if on_hosts:
        # So small that the suite's arrays go through the pipeline, and not inside the vote.
        capacity.BUFFER_BYTES = 384
        comm.close()
        run_checks(vars(suite), dlaunch.init(), folder, "in-pieces", KINDS["numpy"]())
    else:
        run_checks(vars(behaviour), comm, folder, "behaviour")
    assert not {"torch", "paddle"} & set(sys.modules)
