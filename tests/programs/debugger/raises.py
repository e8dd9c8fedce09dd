"""Rank 1 raises, or all ranks do. argv[1] says who opens the debugger."""

import os
import pdb
import sys
import time

rank, how = int(os.environ["RANK"]), sys.argv[1]


def train(batch):
    if rank == 1 or how == "all":
        raise ValueError("bad batch")
    time.sleep(600)


if how == "hook":
    sys.excepthook = lambda *_: pdb.pm()
elif how == "hook-exits":
    sys.excepthook = lambda *_: sys.exit(1)
elif how == "hook-aborts":
    sys.excepthook = lambda *_: os._exit(1)
try:
    train(batch=7 * 6)
except ValueError:
    if how == "except":
        pdb.post_mortem()
    raise
