"""commit_cost.py blocked|auto LAYERS OWN_MIB COUNT: what commits cost the job of ddp_state.py.

AGENT_PID names this node's agent. Each rank prints one record.
"""

import contextlib
import json
import os
import statistics
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import dlaunch

mode, (depth, own_mebibytes, count) = sys.argv[1], map(int, sys.argv[2:])
agent = psutil.Process(int(os.environ["AGENT_PID"]))
dist.init_process_group("gloo")
torch.manual_seed(0)
layers = [torch.nn.Linear(1024, 1024) for _ in range(depth)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
own = torch.ones(own_mebibytes << 20, dtype=torch.uint8)
state = dlaunch.State({"model": model, "optimizer": optimizer, "own": own})


def train():
    began = time.perf_counter()
    optimizer.zero_grad()
    model(torch.ones(4, 1024)).sum().backward()
    optimizer.step()
    return time.perf_counter() - began


def agent_bytes():
    """Allocated in its files without names, which resident memory would miss."""
    sizes = {}
    for link in Path(f"/proc/{agent.pid}/fd").iterdir():
        with contextlib.suppress(OSError):  # it has been closed
            if os.readlink(link).startswith("/memfd:"):
                sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(sizes.values())


def time_together(action):
    time.sleep(0.015 * depth)  # in place of a step, during which the agent finishes with the last commit
    dist.barrier()
    began = time.perf_counter()
    action()
    seconds = time.perf_counter() - began
    dist.barrier()
    return seconds


def measure_blocked():
    train()
    tensors = [*model.state_dict().values(), *(t for each in optimizer.state.values() for t in each.values())]
    local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    share = [own, *sorted(tensors, key=torch.numel)[local_rank::local_size]]
    # Like a commit, the copy goes to each of two places in turn.
    targets = [[torch.empty_like(tensor) for tensor in share] for _ in range(2)]
    commits, copies, held = [], [], 0
    for turn in range(len(targets) + count):
        commits.append(time_together(state.commit))
        copies.append(
            time_together(lambda turn=turn: list(map(torch.Tensor.copy_, targets[turn % 2], share)))
        )
        held = max(held, agent_bytes())
    return {
        "commits": commits[-count:],  # the first ones also pay for their pages
        "copies": copies[-count:],
        "held": held,
        "replicated": sum(tensor.nbytes for tensor in tensors),
        "own": own.nbytes * local_size,
    }


def measure_auto():
    train()
    plain = [train() for _ in range(count // 3)]
    steps = state.steps(sys.maxsize)
    for _ in range(count // 5):  # the interval settles
        next(steps)
        train()
    began, cpu, committing = time.perf_counter(), sum(agent.cpu_times()[:2]), 0.0
    for _ in range(count):
        asked = time.perf_counter()
        next(steps)
        committing += time.perf_counter() - asked
        train()
    seconds, cpu = time.perf_counter() - began, sum(agent.cpu_times()[:2]) - cpu
    plain += [train() for _ in range(count // 3)]
    shares = {"committing": committing / seconds, "agent": cpu / seconds / len(os.sched_getaffinity(0))}
    return {**shares, "step": seconds / count, "plain": statistics.mean(plain)}


record = {"blocked": measure_blocked, "auto": measure_auto}[mode]()
print(f"cost {json.dumps(record)}\n", end="", flush=True)
dist.destroy_process_group()
