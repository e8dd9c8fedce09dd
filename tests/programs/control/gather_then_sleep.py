import os
import time

import dlaunch


def training_loop():
    time.sleep(100)


comm = dlaunch.init()
master = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
print("ready", comm.rank, comm.all_gather_object(comm.rank), *master)
training_loop()
