"""Rank 0 fails. The others have a handler that sets a flag, and wait for it as argv[1] says."""

import signal
import sys

signal.signal(signal.SIGTERM, lambda *_: None)
if sys.argv[1] == "dlaunch":
    import dlaunch

    comm = dlaunch.init()
else:
    from mpi4py.MPI import COMM_WORLD as comm
comm.barrier()
if comm.rank == 0:
    signal.raise_signal(signal.SIGKILL) if sys.argv[2:] else sys.exit(3)
comm.barrier()
