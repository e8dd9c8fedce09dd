"""Setting a GPU that neither framework can use."""

import paddle
import torch

from dlaunch import device

device.set("gpu:1"), device.synchronize(), device.empty_cache()
assert paddle.get_device() == "cpu" and not torch.cuda.is_initialized()
