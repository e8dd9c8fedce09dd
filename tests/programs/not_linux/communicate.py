import os
import socket
import subprocess
import sys

import numpy as np

import dlaunch

comm = dlaunch.init()
if comm.rank == 0:
    with socket.socket() as server:  # without SO_REUSEADDR, Linux refuses a held port as BSD does
        server.bind(("", int(os.environ["MASTER_PORT"])))
    subprocess.run(["sh", "-c", "(sleep 0.5; echo uploaded) &"], start_new_session=True)
print(comm.all_reduce(np.ones(1)), [name for name in sys.modules if name.endswith("system.linux")])
