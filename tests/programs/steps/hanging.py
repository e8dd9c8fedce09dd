"""hanging.py HOW ATTEMPTS: 30 steps, but in the first ATTEMPTS all ranks hang in step 25."""

import ctypes
import os
import sys
import time

import dlaunch


def load():
    if sys.argv[1] == "gil":
        ctypes.PyDLL(None).sleep(600)
    os.mkfifo(mount := f"mount-{os.getpid()}")
    os.open(mount, os.O_RDONLY)  # as on a dead mount


state = dlaunch.State({}, every=10 if sys.argv[2] == "1" else 25)
for step in state.steps(30):
    time.sleep(0.01)
    if step == 25 and int(os.environ["TORCHELASTIC_RESTART_COUNT"]) < int(sys.argv[2]):
        load()
