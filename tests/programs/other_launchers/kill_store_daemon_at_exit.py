import atexit
import os

import psutil

import dlaunch


def kill_the_daemon():
    os.kill(daemon.pid, 9)  # as Slurm does when the first node's tasks have ended


if os.environ["SLURM_PROCID"] == "1":
    atexit.register(kill_the_daemon)  # registered first, so it runs last
dlaunch.init().barrier()
port = int(dlaunch.init()._registry.context._job.store_url.rpartition(":")[2])
(daemon,) = [s for s in psutil.net_connections() if s.status == "LISTEN" and s.laddr.port == port]
dlaunch.init().barrier()
