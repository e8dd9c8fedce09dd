"""Rank 1 sleeps, and the others wait for the device."""

import time
import types

import pretend

import dlaunch

kind = pretend.install("gpu", "nccl")
x = kind.make([1], "float32")

stream = types.SimpleNamespace(synchronize=time.sleep)
comm = dlaunch.init()
comm.all_reduce(x)
if comm.rank == 1:
    time.sleep(100)
stream.synchronize(100)
