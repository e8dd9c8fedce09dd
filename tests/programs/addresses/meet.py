"""Uses all that follows from the nodes' addresses. With "die", rank 1 does so once."""

import os
import sys

import numpy as np

import dlaunch

comm, env = dlaunch.init(), os.environ
total = np.zeros(1)
state = dlaunch.State({"total": total}, every=1)
for step in state.steps(3):
    total += comm.all_reduce(np.ones(1))
    if (step, comm.rank, env["TORCHELASTIC_RESTART_COUNT"]) == (2, 1, "0") and "die" in sys.argv:
        os.kill(os.getpid(), 9)
endpoints = [endpoint.rpartition(":")[0] for endpoint in env["PADDLE_TRAINER_ENDPOINTS"].split(",")]
print("met:", int(total[0]), env["MASTER_ADDR"], env["GLOO_SOCKET_IFNAME"], *endpoints)
