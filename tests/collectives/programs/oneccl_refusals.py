"""The real oneCCL, under each setting that would make it crash or do nothing."""

import importlib.metadata
import os

import numpy as np
from harness import refused

from dlaunch.collectives.engines.ccl import oneccl

assert "mpich" not in {package.name for package in importlib.metadata.distributions()}
os.environ["CCL_PLUGIN"] = oneccl.NULL_PLUGIN
with refused("moves no data"):
    oneccl.load()

os.environ["CCL_PLUGIN"] = "/absent/plugin.so"
with refused("starting", "libccl.so.2", "CCL_PLUGIN"):
    oneccl.load()

os.environ["CCL_PLUGIN"] = oneccl.HOST_PLUGIN
vendor = oneccl.load()
print(vendor.title, *(os.environ[f"CCL_{name}"] for name in ("LOCAL_RANK", "PROCESS_LAUNCHER")))
with refused("cannot use device memory"):
    vendor.stream(0x1000)
comm, x = vendor.connect(vendor.make_id(), 0, 1, 0), np.ones(1)
with refused("a sum failed", vendor.title, "Unsupported onecclDataType_t"):
    vendor.check(vendor.all_reduce(x.ctypes.data, x.ctypes.data, 1, 99, 0, comm, 0), "a sum")

del os.environ["CCL_PLUGIN"]  # as when oneCCL takes this plugin because it cannot load the other
vendor = oneccl.load()
with refused("cannot use xpu:0"):
    vendor.connect(bytes(oneccl.ID_BYTES), 0, 1, 0)
with refused("needs a SYCL queue"):
    vendor.stream(0)

oneccl.OLDEST = (2030, 1, 0)
with refused("is oneCCL 2022.1.0", "needs 2030.1 or newer", "DLAUNCH_ONECCL_LIBRARY"):
    oneccl.load()
