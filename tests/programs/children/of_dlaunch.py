"""Children of rank 0 try to use what is the rank's, before and after it has joined the world."""

import multiprocessing
import os
import subprocess
import sys

import numpy as np

import dlaunch
from dlaunch.collectives.launcher_env import find_launcher


def mpi_size():
    from mpi4py import MPI

    return MPI.COMM_WORLD.size


def report(call):
    try:
        call()
    except dlaunch.DlaunchError as error:
        print("refused:", error)


def run_child(what, **how):
    subprocess.run([sys.executable, __file__, what], check=True, **how)


if "init" in sys.argv:
    sys.exit(report(dlaunch.init))
if "state" in sys.argv:
    sys.exit(report(lambda: dlaunch.State({})))

is_first = os.environ["RANK"] == "0"
if is_first:
    run_child("init")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(report, [dlaunch.init])
        if "runner" in sys.argv:  # without it, the first process to start MPI is taken for the rank
            print("a worker's world has", pool.apply(mpi_size))
comm, state = dlaunch.init(), dlaunch.State({"x": np.ones(1)})
assert find_launcher() is None, "starting MPI has changed who seems to have launched the rank"
wrapped = dlaunch.MPICommunicator(sys.modules["mpi4py.MPI"].COMM_WORLD)
handle = comm.all_reduce(np.ones(1), async_op=True)
if is_first:
    run_child("init", close_fds=False)
    run_child("state", close_fds=False)
    if (child := os.fork()) == 0:
        for call in (comm.barrier, handle.wait, wrapped.Barrier, dlaunch.init, state.commit):
            report(call)
        sys.exit(3)
    print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
state.commit()
print("sums", handle.wait(), comm.all_reduce(np.ones(1)))
