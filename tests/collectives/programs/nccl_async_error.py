"""NCCL fails after the last call."""

import os
import time
from pathlib import Path

import pretend

import dlaunch
from dlaunch.collectives.engines.ccl import engine

kind = pretend.install("gpu", "nccl")
x = kind.make([1], "float32")
engine.GRACE_SECONDS = 0.1
dlaunch.init().all_reduce(x)
Path(os.environ["STANDIN_BROKEN"]).touch()
time.sleep(100)
