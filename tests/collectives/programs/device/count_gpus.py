"""Prints dlaunch's count of GPUs, then CUDA's."""

import ctypes

import dlaunch

ours, cuda, theirs = dlaunch.device.count(), ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
if cuda.cuInit(0) == 0:
    cuda.cuDeviceGetCount(ctypes.byref(theirs))
print(ours, theirs.value)
