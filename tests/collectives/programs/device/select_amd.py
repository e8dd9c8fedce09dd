"""HIP is driven only once something else has loaded it: select_amd.py LIBRARY"""

import ctypes
import sys
from pathlib import Path

import pytest

from dlaunch import DlaunchError, device

assert device.set(1) == "gpu:1"
device.synchronize()
assert "libamdhip64" not in Path("/proc/self/maps").read_text()

hip, current = ctypes.CDLL(sys.argv[1]), ctypes.c_int()  # not globally, as CuPy's and JAX's is loaded
device.set(1)
hip.hipSetDevice(0)
device.synchronize()
hip.hipGetDevice(ctypes.byref(current))
assert current.value == 0, "waiting leaves the thread's device as it was"
with pytest.raises(DlaunchError, match=r"HIP's hipSetDevice failed: invalid device ordinal \(101\)"):
    device.set(2)
