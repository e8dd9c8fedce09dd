"""ddp.py without checkpoints: dlaunch keeps its state, so a failure costs one step."""

import argparse
import os

import torch
import torch.distributed as dist

import dlaunch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--fail-at", type=int, help="have rank 3 fail at this step of the first attempt")
args = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

state = dlaunch.State({"model": model, "optimizer": optimizer}, every=1)
for done in state.steps(args.steps):
    step = done + 1
    if (rank, step) == (3, args.fail_at) and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise ValueError("bad batch")
    torch.manual_seed(step * dist.get_world_size() + rank)  # a batch of its own for each step and rank
    x = torch.randn(32, 8)
    loss = torch.nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % 100 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

dist.destroy_process_group()
