"""Leaves a key and raises in the first attempt. In the second it runs the script argv[1]."""

import os
import runpy
import sys

import dlaunch

if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    comm = dlaunch.init()
    comm.store.set("from/1", b"stale")
    comm.barrier()
    _ = 1 / comm.rank
    comm.barrier()
runpy.run_path(sys.argv.pop(1))
