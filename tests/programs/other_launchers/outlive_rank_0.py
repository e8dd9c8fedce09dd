import contextlib
import os

import psutil

import dlaunch
from dlaunch.collectives import shutdown

shutdown.GRACE_SECONDS = 0.1
comm = dlaunch.init()
first = comm.broadcast_object(os.getpid())
if comm.rank == 1:
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.wait_procs([psutil.Process(first)], timeout=20)
    print("alone", psutil.pid_exists(first), comm.store.add("n", 2))
