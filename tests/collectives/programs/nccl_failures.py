"""Each way in which the stand-in for NCCL can fail."""

import os
import time
from pathlib import Path

import numpy as np
import pretend
from harness import refused

import dlaunch

kind = pretend.install("gpu", "nccl")
x = kind.make([1], "float32")
comm = dlaunch.init()
with refused("on gpu:7", f"communicator on gpu:{comm.rank}", "dlaunch.device.set('gpu:7')"):
    comm.all_reduce(pretend.Array(np.ones(1), "gpu:7"))

group = comm.group([0, 1], ring_id=1)
for _ in range(2):  # the ranks disagree: the first notices and aborts, which the second notices
    with refused("all_reduce failed", ["invalid argument", "remote error"][comm.rank], "detail"):
        group.all_reduce(kind.make([1] * (1 + comm.rank), "float32"))
group.close()

comm.all_reduce(x)
comm.barrier()
Path(os.environ["STANDIN_BROKEN"]).touch()
while not comm._devices.whole._comm.fault:
    time.sleep(0.01)
with refused("queued on the device", "remote error"):
    comm.all_reduce(x)
assert comm.all_reduce(np.ones(1)) == 2

part = comm.split(0)
os.environ["STANDIN_HANG"] = "1"
part._devices.timeout = 0.2
comm._registry.context.share_id = lambda spec, make_id: make_id()
with refused("did not connect a group of 2 ranks in 0.2 s"):
    part.all_reduce(x)
