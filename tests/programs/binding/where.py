"""Prints where this rank runs. With `fail`, the first attempt then fails; `spawn` starts two more."""

import json
import os
import sys
from pathlib import Path

import numpy as np

np.ones((300, 300)) @ np.ones((300, 300))  # BLAS starts its threads
masks = {tuple(sorted(os.sched_getaffinity(int(thread)))) for thread in os.listdir("/proc/self/task")}
report = {
    "name": f"{os.environ.get('ROLE_NAME')}:{os.environ.get('RANK')}",
    "cpus": sorted(set().union(*masks)),
    "memory": Path("/proc/self/numa_maps").read_text().split()[1],
    "threads": os.environ.get("OMP_NUM_THREADS"),
}
print("where", json.dumps(report), flush=True)
if sys.argv[1:]:
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    if "fail" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(1)
    if "spawn" in sys.argv:
        MPI.COMM_WORLD.Spawn(sys.executable, [__file__, "spawned"], 2).Disconnect()
    if "spawned" in sys.argv:
        MPI.Comm.Get_parent().Disconnect()
