"""Setting a GPU, as more and more frameworks are loaded."""

import warnings
from unittest.mock import call

from helpers import mock, refusal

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

cupy = mock("cupy")
assert device.generator(5) is cupy.random.default_rng.return_value
paddle = mock("paddle")
device.generator(5)
assert paddle.base.core.default_cuda_generator.mock_calls == [call(1), call().manual_seed(5)]
torch = mock("torch")
device.generator(5)
assert torch.Generator.mock_calls == [call(device="cuda:1"), call().manual_seed(5)]

device.set(2), device.synchronize(), device.empty_cache()
used = [one for one in torch.cuda.method_calls if one != call.is_available()]
assert used == [call.set_device(2), call.synchronize(2), call.empty_cache()]
assert paddle.device.method_calls == [call.synchronize("gpu:2"), call.cuda.empty_cache()]
cupy.cuda.Device.assert_has_calls([call(2), call().use()])
cupy.get_default_memory_pool().free_all_blocks.assert_called_once()

torch.cuda.is_available.return_value = False  # a build for the CPU
device.set("gpu"), device.set("cpu")
torch.cuda.set_device.assert_called_once()
assert paddle.set_device.mock_calls == [call("gpu:2"), call("gpu:0"), call("cpu")]
assert bind_rank() == "cpu"
