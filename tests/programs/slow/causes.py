"""A job without an end, and a cause of slowness for each rank: causes.py dlaunch|mpi4py CAUSE...

A cause is "none", "function", "collector", or the folder of a control group to join.
"""

import gc
import os
import sys
import time
from pathlib import Path

import dlaunch

library, cause = sys.argv[1], sys.argv[2 + int(os.environ["RANK"])]
if library == "mpi4py":
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
else:
    comm = dlaunch.init()


def pause(seconds):
    time.sleep(seconds)


def augment():
    return [pause(0.01) for _ in range(4)]


def forward():
    end = time.thread_time() + 0.004
    while time.thread_time() < end:
        pass
    pause(0.02)


heap = [[] for _ in range(400_000 if cause == "collector" else 0)]
if os.path.isdir(cause):
    Path(cause, "cgroup.procs").write_text(str(os.getpid()))
while True:
    forward()
    if cause == "function":
        augment()
    elif cause == "collector":
        gc.collect()
    comm.barrier()
