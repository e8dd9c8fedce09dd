"""Setting one of Intel's XPUs."""

from helpers import mock

from dlaunch import device
from dlaunch.collectives.device import library

torch, paddle, cupy = mock("torch"), mock("paddle"), mock("cupy")
assert (device.count(), device.set("xpu:1"), library("xpu:1")) == (2, "xpu:1", "oneccl")
device.synchronize(), device.generator(3)
torch.xpu.set_device.assert_called_once_with(1)
torch.xpu.synchronize.assert_called_once_with(1)
torch.Generator.assert_called_once_with(device="xpu:1")
assert not paddle.method_calls and not cupy.method_calls
