"""Small all-reduces and nothing else: all_reduce_loop.py torch|dlaunch SECONDS BENCHMARK_PID

Each rank prints the CPU time that it, the watch's thread inside it, and the agent spent during the loop.
"""

import json
import os
import sys
import time

from cpu_clocks import agent_of, cpu_seconds

BATCH = 200

library, seconds, benchmark = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
# The libraries have started no thread yet, so any other is the launcher's.
watchers = [int(task) for task in os.listdir("/proc/self/task") if int(task) != os.getpid()]
agent = agent_of(benchmark)

if library == "torch":
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    values, all_reduce = torch.zeros(1), dist.all_reduce
else:
    import numpy as np

    import dlaunch

    comm, values = dlaunch.init(), np.zeros(1)

    def all_reduce(x):
        comm.all_reduce(x, out=x)


def clocks() -> dict[str, float]:
    return {
        "wall": time.perf_counter(),
        "rank": time.process_time(),
        "watcher": sum(cpu_seconds(task, thread=True) for task in watchers),
        "agent": cpu_seconds(agent, thread=False),
    }


all_reduce(values)
before, calls = clocks(), 0
while not values[0]:  # the sum carries any rank's wish to stop
    for _ in range(BATCH - 1):
        all_reduce(values)
    values[0] = time.perf_counter() - before["wall"] >= seconds
    all_reduce(values)
    calls += BATCH
spent = {name: now - before[name] for name, now in clocks().items()}
print("spent", json.dumps({**spent, "calls": calls}), flush=True)
if library == "torch":
    dist.destroy_process_group()
