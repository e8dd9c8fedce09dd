"""The last rank writes more than dlaunch buffers, while the others wait for it."""

import sys
from pathlib import Path

import dlaunch

comm = dlaunch.init()
comm.barrier()
if comm.rank == comm.size - 1:
    Path(sys.argv[1]).touch()
    for _ in range(8000):
        print("x" * 1000)
comm.barrier()
