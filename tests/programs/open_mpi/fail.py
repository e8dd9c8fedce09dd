"""Rank 1 fails in the way that is named, in the first attempt. The others wait for it in a barrier."""

import os
import signal
import sys
import time

from mpi4py import MPI

world, how = MPI.COMM_WORLD, sys.argv[1]
if how == "leave":
    os._exit(0) if world.rank else sys.exit(0)
world.allreduce(1)
if world.rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if how == "abort":
        world.Abort(7)
    elif how == "fatal":
        world.Set_errhandler(MPI.ERRORS_ARE_FATAL)
        world.Send(b"", 99)
    elif how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "publish":
        MPI.Publish_name("service", "port")
    elif how == "pool":
        from mpi4py.futures import MPIPoolExecutor

        MPIPoolExecutor(1).submit(abs, 1).result()
    elif how == "sleep":
        print("asleep", flush=True)
        time.sleep(600)
    raise ValueError("a bad batch")
world.Barrier()
print("sum", world.allreduce(1))
