"""Rank 1 never comes. argv has the call that waits for it in each attempt, and that call's timeout."""

import os
import sys
import time
from datetime import timedelta

import torch.distributed as dist


def prepare():
    time.sleep(600)


call, seconds = sys.argv[1 + int(os.environ["TORCHELASTIC_RESTART_COUNT"])].split(":")
rank, timeout = int(os.environ["RANK"]), timedelta(seconds=float(seconds))
if call == "new_group":
    dist.init_process_group("gloo")
if rank == 1:
    prepare()
if call == "new_group":
    dist.new_group(timeout=timeout)
dist.init_process_group("gloo", timeout=timeout)
