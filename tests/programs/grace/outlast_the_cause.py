"""Rank 0 fails, with a file that it never closes. Rank 1 is at work until rank 0 has gone."""

import os
import signal
import time

import psutil
from mpi4py.MPI import COMM_WORLD as comm

signal.signal(signal.SIGTERM, lambda *_: None)
cause = comm.allgather(os.getpid())[0]
if comm.rank == 0:
    unclosed = open("unclosed", "w")  # noqa: SIM115
    unclosed.write("flushed")
    raise ValueError("bad batch")
while psutil.pid_exists(cause):
    time.sleep(0.01)
print("saved")
