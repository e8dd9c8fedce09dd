"""A rank that works on its own real GPU."""

import os

import torch

import dlaunch

device, index = dlaunch.device, int(os.environ["LOCAL_RANK"])
assert device.count() == torch.cuda.device_count() == int(os.environ["WORLD_SIZE"])
assert device.current() == device.set("gpu") == f"gpu:{index}"
assert torch.cuda.current_device() == index
draws = [torch.rand(1 << 22, device="cuda", generator=device.generator([1, index])) for _ in range(2)]
assert torch.equal(*draws)
del draws
device.synchronize()
held = torch.cuda.memory_reserved()
device.empty_cache()
assert torch.cuda.memory_reserved() < held
