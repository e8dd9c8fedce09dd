"""DDP steps of 10 ms of CPU time, from a DataLoader: step_cost.py SKIPPED_SECONDS SECONDS BENCHMARK_PID

Each rank prints the CPU time that it spent during the loop, and that dlaunch did: in the calls that it hooks
or wraps, in its threads inside the rank, and in the agent.
"""

import json
import os
import sys
import time

import psutil
from cpu_clocks import agent_of, cpu_seconds

skipped, seconds, agent = float(sys.argv[1]), float(sys.argv[2]), agent_of(int(sys.argv[3]))
# The libraries have started no thread yet, so any other is the launcher's.
watchers = [thread.id for thread in psutil.Process().threads() if thread.id != os.getpid()]

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks  # noqa: E402

STEP = 0.01
WRAPPED = [
    (torch.utils.data.dataloader._BaseDataLoaderIter, "__next__"),
    (torch.autograd, "_engine_run_backward"),
    (dist.Reducer, "prepare_for_backward"),
    (dist.Work, "wait"),
]
in_calls = 0.0


def metered(function, sign):
    def call(*args, **kwargs):
        global in_calls
        began = time.thread_time()
        result = function(*args, **kwargs)
        in_calls += sign * (time.thread_time() - began)
        return result

    return call


def meter_wrapped(sign):
    """Once beneath dlaunch's wrappers and once around them. The difference includes the inner meter."""
    for owner, name in WRAPPED:
        setattr(owner, name, metered(getattr(owner, name), sign))


def clocks() -> dict[str, float]:
    return {
        "rank": time.process_time(),
        "calls": in_calls,
        "watcher": sum(cpu_seconds(task, thread=True) for task in watchers),
        "agent": cpu_seconds(agent, thread=False),
    }


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
meter_wrapped(-1)
rate = min(1, len(os.sched_getaffinity(0)) / dist.get_world_size()) / STEP
first, steps = int(skipped * rate), int(seconds * rate)
ended = time.thread_time()
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(first + steps, 4))):
    if step == first:
        meter_wrapped(+1)
        for hooks in (_global_optimizer_pre_hooks, _global_optimizer_post_hooks):
            hooks.update({key: metered(hook, +1) for key, hook in hooks.items()})
        before = clocks()
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
    while time.thread_time() < ended + STEP:
        sum(range(1000))
    ended = time.thread_time()
print("spent", json.dumps({name: now - before[name] for name, now in clocks().items()}), flush=True)
dist.destroy_process_group()
