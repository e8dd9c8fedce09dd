import ctypes
import os

import dlaunch

if os.environ["LOCAL_RANK"] == "2":
    os.environ["CUDA_VISIBLE_DEVICES"] = "2"
comm, index = dlaunch.init(), ctypes.c_int()
assert ctypes.CDLL("libcuda.so.1").cuCtxGetDevice(ctypes.byref(index)) == 0
assert comm.device == dlaunch.device.current() == f"gpu:{index.value}"
assert index.value == [0, 1, 0][comm.rank]
