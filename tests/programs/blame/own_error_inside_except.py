"""Rank 0 works inside an `except` block, rank 1 is done, and rank 2 runs argv[1], which fails."""

import os
import sys
import time
from pathlib import Path

import psutil

rank = os.environ["RANK"]
if rank == "0":
    try:
        open("no-checkpoint-yet").close()
    except FileNotFoundError:
        Path("working").touch()
        time.sleep(600)
elif rank == "1":
    os.symlink(str(os.getpid()), "pid")
else:
    while not (Path("working").exists() and Path("pid").is_symlink()):
        time.sleep(0.01)
    while psutil.pid_exists(int(os.readlink("pid"))):
        time.sleep(0.01)
    exec(sys.argv[1])
