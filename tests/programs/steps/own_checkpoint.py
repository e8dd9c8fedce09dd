"""20 steps of the named optimizer. It fails after 7, with no checkpoint, and after 13, with that of 10."""

import os
import sys

import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer, first = getattr(torch.optim, sys.argv[1])(model.parameters()), 0
if os.path.exists("checkpoint"):
    weights, moments, first = torch.load("checkpoint")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
for step in range(first, 20):
    if step == {"0": 7, "1": 13}.get(os.environ["TORCHELASTIC_RESTART_COUNT"]):
        os._exit(1)
    if step == 10:
        torch.save((model.state_dict(), optimizer.state_dict(), step), "checkpoint")
    model(torch.ones(4)).backward()
    optimizer.step()
