"""Each way in which the stand-in for NCCL can fail."""

import os
import time
from pathlib import Path

import cupy
import numpy as np
from harness import refused

import dlaunch

comm = dlaunch.init()
x = cupy.ones(1)
with cupy.cuda.Device(2), refused("on gpu:2", f"communicator on gpu:{comm.rank}", "device.set('gpu:2')"):
    comm.all_reduce(cupy.ones(1))

group = comm.group([0, 1], ring_id=1)
for _ in range(2):  # the ranks disagree: the first notices and aborts, which the second notices
    with refused("all_reduce failed", ["invalid argument", "remote error"][comm.rank], "detail"):
        group.all_reduce(cupy.ones(1 + comm.rank))
group.close()

comm.all_reduce(x)
comm.barrier()
Path(os.environ["STAND_IN_BROKEN"]).touch()
while not comm._devices.whole._comm.fault:
    time.sleep(0.01)
with refused("queued on the device", "remote error"):
    comm.all_reduce(x)
assert comm.all_reduce(np.ones(1)) == 2

part = comm.split(0)
os.environ["STAND_IN_NCCL"] = "absent"
part._devices.timeout = 0.2
comm._registry.context.share_id = lambda spec, make_id: make_id()
with refused("did not connect a group of 2 ranks in 0.2 s"):
    part.all_reduce(x)
