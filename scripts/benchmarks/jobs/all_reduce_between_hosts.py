"""A rank that times float32 all-reduces in place, in turn: all_reduce_between_hosts.py ROUNDS CONTENDER...

It prints, by size and contender, the seconds that a call takes and the bytes that all hosts send for it.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from host_all_reduce import SIZES, WARM_CALLS
from mpi4py import MPI

import dlaunch

ROUND_SECONDS = 0.1
SENT = Path("/sys/class/net", os.environ["GLOO_SOCKET_IFNAME"], "statistics/tx_bytes")

Contender = Callable[[Any], object]
comm = dlaunch.init()


def contender(name: str) -> Contender:
    if name == "dlaunch":
        return lambda x: comm.all_reduce(x, out=x)
    if name == "mpi4py":
        return lambda x: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, x)
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    return lambda x: dist.all_reduce(torch.from_numpy(x))


def cost(all_reduce: Contender, x: Any, calls: int) -> list[float]:
    """Of one call: the slowest rank's seconds, and the bytes. Ranks that wait in a barrier sleep."""
    comm.barrier()
    sent, start = int(SENT.read_text()), time.perf_counter()
    for _ in range(calls):
        all_reduce(x)
    seconds = comm.all_reduce(np.array(time.perf_counter() - start), "max")
    sent = comm.all_reduce(np.array(int(SENT.read_text()) - sent if comm.local_rank == 0 else 0))
    return [float(seconds) / calls, float(sent) / calls]


def measure(contenders: dict[str, Contender], nbytes: int, rounds: int) -> dict[str, list[float]]:
    x, calls = np.empty(nbytes // 4, np.float32), {}
    for name, all_reduce in contenders.items():
        x[:] = comm.rank + 1
        seconds, _ = cost(all_reduce, x, 1)
        if (x != comm.size * (comm.size + 1) // 2).any():
            sys.exit(f"{name} got a wrong sum of {nbytes} bytes")
        x[:] = 0  # which cannot overflow
        if seconds < ROUND_SECONDS:  # the first call also connects
            seconds, _ = cost(all_reduce, x, 3)
        calls[name] = max(1, round(ROUND_SECONDS / seconds))
    samples: dict[str, list[list[float]]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in sorted(contenders, reverse=turn % 2 == 0):
            samples[name].append(cost(contenders[name], x, calls[name]))
    return {name: list(map(statistics.median, zip(*got, strict=True))) for name, got in samples.items()}


if __name__ == "__main__":
    chosen = {name: contender(name) for name in sys.argv[2:]}
    cost(contender("dlaunch"), np.zeros(1), WARM_CALLS)
    results = {nbytes: measure(chosen, nbytes, int(sys.argv[1])) for nbytes in SIZES}
    if comm.rank == 0:
        print(f"results {json.dumps(results)}")
