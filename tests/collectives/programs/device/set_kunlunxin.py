"""Setting one of Kunlunxin's XPUs, once Paddle has loaded the runtime."""

import ctypes

import paddle
import torch

from dlaunch import device
from dlaunch.collectives.device import library

assert (device.count(), device.set("xpu:1"), library("xpu:1")) == (2, "xpu:1", "bkcl")
device.synchronize(), device.empty_cache()
assert device.generator(3).initial_seed() == 3
assert paddle.get_device() == "xpu:1" and not torch.xpu.is_initialized()
paddles_own = ctypes.c_int()
ctypes.CDLL("libxpurt.so.2").xpu_current_device(ctypes.byref(paddles_own))
assert paddles_own.value == 1
