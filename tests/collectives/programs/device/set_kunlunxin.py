"""Setting one of Kunlunxin's XPUs."""

from helpers import mock

from dlaunch import device
from dlaunch.collectives.device import library

torch, paddle = mock("torch"), mock("paddle")
assert (device.count(), device.set("xpu:1"), library("xpu:1")) == (2, "xpu:1", "bkcl")
device.synchronize()
paddle.set_device.assert_called_once_with("xpu:1")
assert not torch.xpu.mock_calls and not torch.cuda.mock_calls
