"""Setting one of Intel's XPUs."""

import cupy  # noqa: F401 (which has none)
import paddle
import torch

from dlaunch import device
from dlaunch.collectives.device import library

assert (device.count(), device.set("xpu:1"), library("xpu:1")) == (2, "xpu:1", "oneccl")
device.synchronize(), device.empty_cache()
assert device.generator(3).device == torch.ones(1, device="xpu").device == torch.device("xpu:1")
assert paddle.get_device() == "cpu"
