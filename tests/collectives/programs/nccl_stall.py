"""Rank 1 sleeps, and the others wait for the device."""

import time
import types

import cupy

import dlaunch


def current_stream():
    """The watch knows a call's result by the method's name alone. In a variable it would see the sleep."""
    return types.SimpleNamespace(synchronize=time.sleep)


comm = dlaunch.init()
x = cupy.ones(1)
comm.all_reduce(x)
comm.all_reduce(x)  # a wait in the first, which connects, may have had its one report
if comm.rank == 1:
    time.sleep(100)
current_stream().synchronize(100)
