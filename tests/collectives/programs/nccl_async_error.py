"""NCCL fails after the last call."""

import os
import time
from pathlib import Path

import cupy

import dlaunch
from dlaunch.collectives.engines.ccl import comm as ccl_comm

ccl_comm.GRACE_SECONDS = 0.1
dlaunch.init().all_reduce(cupy.ones(1))
Path(os.environ["STAND_IN_BROKEN"]).touch()
time.sleep(100)
