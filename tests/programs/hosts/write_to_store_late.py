"""Rank 0 writes to the store argv[1] well after rank 1 has ended."""

import os
import sys
import time

import psutil

import dlaunch.store

print("rank", os.environ["RANK"])
with dlaunch.store.connect(sys.argv[1]) as store:
    if os.environ["RANK"] == "1":
        store.set("pid", str(os.getpid()).encode())
        sys.exit()
    pid = int(store.get("pid"))
while psutil.pid_exists(pid):
    time.sleep(0.01)
time.sleep(1.5)  # for that node to close the store, if it wrongly would
dlaunch.store.connect(sys.argv[1], timeout=0).set("late", b"1")
