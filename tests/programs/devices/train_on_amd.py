"""A step of training on the rank's GPU. Prints what the rank was given, and each copy of ROCm's libraries."""

import json
import os
import re
from pathlib import Path

import torch

import dlaunch

comm = dlaunch.init()
weights = torch.ones(3, device="cuda", requires_grad=True)
(weights * (comm.rank + 1)).sum().backward()
assert comm.all_reduce(weights.grad).tolist() == [3, 3, 3]
dlaunch.device.synchronize()
copies = set(re.findall(r"\w+/lib/lib(?:amdhip64|[nr]ccl|cuda)\.so\S*", Path("/proc/self/maps").read_text()))
facts = [comm.backend, comm.device, torch.cuda.current_device(), os.environ["PADDLE_DISTRI_BACKEND"]]
print("has", json.dumps([*facts, *sorted(copies)]))
