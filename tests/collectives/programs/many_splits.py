"""More splits than MPI has communicators: dropped, then kept."""

import dlaunch

comm = dlaunch.init()
for _ in range(2100):
    comm.split(0).barrier()
try:
    kept = [comm.split(0) for _ in range(2100)]
except dlaunch.DlaunchError as error:
    print(error)
