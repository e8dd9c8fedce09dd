"""Rank 1 of two refuses calls on device memory."""

import time

import cupy
from harness import refused

import dlaunch
from dlaunch.collectives import group
from dlaunch.collectives.engines.ccl import comm as ccl_comm

comm = dlaunch.init()
x = cupy.ones(1)
for call in (
    comm.all_gather,
    lambda given: comm.all_to_all([given] * 2),
    lambda given: comm.broadcast(given, 1),
):
    with refused("NoneType"):
        call(None if comm.rank else x)
    assert comm.all_reduce(x).get() == 2
with refused("op must be"):
    comm.all_reduce(x, "mean")
assert comm.all_reduce(x).get() == 2
print("in step", flush=True)
comm.barrier()

# Rank 0 queues this one without asking, and it must not pair with rank 1's next.
group.REFUSAL_SECONDS = ccl_comm.GRACE_SECONDS = 0.1
if comm.rank:
    with refused("op must be"):
        comm.all_reduce(x, "mean")
    with refused("out of step"):
        comm.all_reduce(x)
    time.sleep(100)  # its exit would end rank 0's call in the stand-in
else:
    print("a sum:", comm.all_reduce(x).get())
