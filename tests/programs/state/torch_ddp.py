"""DDP with dropout, batch norm, schedulers, a scaler and a prefetching loader."""

import random

import numpy as np
import torch
import torch.distributed as dist
from outcome import RANK, digest, maybe_die, report
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import dlaunch


class Network(nn.Module):
    """Its gradients become ready in an order that is neither that of its parameters nor the reverse."""

    def __init__(self):
        super().__init__()
        self.middle, self.last, self.first = nn.Linear(300, 300), nn.Linear(300, 1), nn.Linear(9, 300)
        self.tied = nn.Linear(300, 300)
        self.tied.weight = self.middle.weight
        self.norm, self.drop = nn.BatchNorm1d(300), nn.Dropout(0.3)

    def forward(self, x):
        return self.last(self.tied(self.middle(self.drop(self.norm(self.first(x)).relu())).tanh()))


def count_and_reduce(group, bucket):
    reductions[0] += 1
    return allreduce_hook(group, bucket)


dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(torch.randn(101, 9), torch.randn(101, 1))
pairs = [dist.new_group([first, first + 1]) for first in range(0, dist.get_world_size(), 2)]
model = DistributedDataParallel(Network(), bucket_cap_mb=0.1)
hooked = DistributedDataParallel(Network(), gradient_as_bucket_view=True)
hooked.register_comm_hook(None, count_and_reduce)
paired = DistributedDataParallel(Network(), process_group=pairs[RANK // 2])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
zero = ZeroRedundancyOptimizer(hooked.parameters(), torch.optim.Adam, lr=0.01)
sgd = torch.optim.SGD(paired.parameters(), lr=0.01, momentum=0.9)
schedulers = [lr_scheduler.MultiStepLR(optimizer, [2, 6]), lr_scheduler.CosineAnnealingLR(zero, 9)]
scaler = torch.amp.GradScaler("cpu", growth_interval=3)
reductions = [0]
for seed in (torch.manual_seed, np.random.seed, random.seed):
    seed(1 + RANK)

state = dlaunch.State(
    {
        "optimizer": optimizer,
        "model": model,
        "others": {"hooked": hooked, "zero": zero, "paired": paired, "sgd": sgd},
        "schedulers": schedulers,
        "scaler": scaler,
        "reductions": reductions,
        "losses": [],
    },
    every=1,
)
assert all(parameter.grad is None for parameter in model.parameters())
first = state.step
loader = DataLoader(data, batch_sampler=state.batches(len(data), 30), num_workers=int(RANK == 0))
for step, (x, y) in zip(state.steps(8), loader, strict=False):
    x = x * random.uniform(0.9, 1.1) + np.random.normal(0, 0.1)
    loss = sum(nn.functional.mse_loss(network(x), y) for network in (model, hooked, paired))
    scaler.scale(loss).backward()
    for each in (optimizer, zero, sgd):
        scaler.step(each)
        each.zero_grad()
    maybe_die(step)
    scaler.update()
    for scheduler in schedulers:
        scheduler.step()
    state["losses"].append(loss.item())

tensors = [t.numpy() for network in (model, hooked, paired) for t in network.state_dict().values()]
result = [digest(tensors), state["losses"], reductions, scaler.get_scale(), torch.rand(()).item()]
report(first=first, result=result)
dist.destroy_process_group()
