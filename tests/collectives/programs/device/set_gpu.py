"""Setting a GPU, as more and more frameworks are loaded."""

import warnings
from importlib import import_module

import numpy as np
from helpers import refusal

from dlaunch import device
from dlaunch.collectives.device import bind_rank

assert device.set("cuda:1") == bind_rank() == device.current() == "gpu:1"
assert "3 GPUs are visible" in refusal(device.set, "gpu:3")
assert "no XPU is visible" in refusal(device.set, "xpu")
refusal(device.set, None), refusal(device.set, -1)
device.synchronize()
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    assert device.generator(None) is None and not warned
    assert device.generator(1) is None and "no generator for gpu:1" in str(warned[0].message)

cupy = import_module("cupy")
assert device.generator(5).random() == np.random.default_rng(5).random()
paddle = import_module("paddle")
assert device.generator(2**64 - 1).initial_seed() == 2**64 - 1
torch = import_module("torch")
assert (device.generator(5).device, device.generator(5).initial_seed()) == (torch.device("cuda:1"), 5)

device.set(torch.device("cuda", 2)), device.synchronize(), device.empty_cache()
assert torch.ones(1, device="cuda").device.index == cupy.ones(1).device.id == 2
assert paddle.ones([1]).place.gpu_device_id() == 2

device.set("gpu"), device.set("cpu")
assert paddle.ones([1]).place.is_cpu_place()
assert bind_rank() == "cpu"
