"""Accelerate's wrappers around a model, an optimizer and a scheduler."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from outcome import digest, maybe_die, report
from torch import nn
from torch.utils.data import DataLoader

import dlaunch

accelerator = Accelerator()
set_seed(0)
data = torch.randn(50, 5)
network = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(0.2), nn.Linear(7, 1))
adam = torch.optim.Adam(network.parameters(), lr=0.01)
model, optimizer, scheduler = accelerator.prepare(
    network, adam, torch.optim.lr_scheduler.OneCycleLR(adam, 0.1, total_steps=30)
)
set_seed(1, device_specific=True)

state = dlaunch.State({"model": model, "optimizer": optimizer, "scheduler": scheduler}, every=1)
first = state.step
for step, x in zip(state.steps(6), DataLoader(data, batch_sampler=state.batches(50, 12)), strict=False):
    accelerator.backward(model(x).square().mean())
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    maybe_die(step)
report(first=first, result=digest(tensor.numpy() for tensor in model.state_dict().values()))
accelerator.end_training()
