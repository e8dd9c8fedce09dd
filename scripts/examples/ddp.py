"""An ordinary torch DDP script, with checkpoints. It knows nothing of dlaunch, and runs on CPUs."""

import argparse
import os

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--checkpoint", help="save to this file every 100 steps, and resume from it")
parser.add_argument("--fail-at", type=int, help="have rank 3 fail at this step of the first attempt")
args = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer = torch.optim.SGD(network.parameters(), lr=0.02, momentum=0.9)
done = 0
if args.checkpoint and os.path.exists(args.checkpoint):
    saved = torch.load(args.checkpoint)
    network.load_state_dict(saved["network"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]
model = torch.nn.parallel.DistributedDataParallel(network)

for step in range(done + 1, args.steps + 1):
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
        if args.checkpoint:
            state = {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, f"{args.checkpoint}.new")
            os.replace(f"{args.checkpoint}.new", args.checkpoint)  # a kill cannot leave half a file

dist.destroy_process_group()
