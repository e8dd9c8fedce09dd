"""Packed, strided and 0-d tensors on a GPU, with dropout from its generator."""

import torch
from outcome import digest, maybe_die, report
from torch import nn

import dlaunch

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(0.2), nn.Linear(7, 1)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
strided = torch.zeros(3, 2, dtype=torch.bfloat16, device="cuda").T

state = dlaunch.State({"model": model, "optimizer": optimizer, "strided": strided}, every=1)
first = state.step
for step in state.steps(6):
    model(torch.randn(8, 5, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    strided += torch.rand(2, 3, device="cuda")
    maybe_die(step)
report(first=first, result=digest(t.float().cpu().numpy() for t in (*model.state_dict().values(), strided)))
