"""The last rank is in `prepare` while the others wait for it. Each attempt waits in another way."""

import os
import time

import dlaunch


def prepare():
    time.sleep(600)


attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
comm = dlaunch.init() if attempt else None
if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
    prepare()
elif comm:
    comm.store.get("ready", timeout=1)
else:
    dlaunch.init(timeout=3)
