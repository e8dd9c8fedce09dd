"""A rank of scripts/check-accelerator: time all-reduce on a GPU, in turn with torch's own NCCL group."""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import dlaunch

# isort: split
from own_device import take_torch_device

SIZES = {"8 B": 8, "64 KiB": 1 << 16, "1 MiB": 1 << 20, "16 MiB": 1 << 24, "128 MiB": 1 << 27}
ROUNDS = 21
ALLOWED = 1.05

device, backend = take_torch_device()
comm = dlaunch.init()
dist.init_process_group(backend)


def microseconds(call: Callable[[torch.Tensor], object], x: torch.Tensor) -> tuple[float, float]:
    """For one call, on the slowest rank: until it is done, and until it is queued."""
    calls = max(2, min(40, (1 << 26) // x.nbytes))
    torch.cuda.synchronize()
    comm.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call(x)
    queued = time.perf_counter() - start
    torch.cuda.synchronize()
    ranks = comm.all_gather_object((time.perf_counter() - start, queued))
    done, queued = (max(seconds) / calls * 1e6 for seconds in zip(*ranks, strict=True))
    return done, queued


contenders = {"dlaunch": lambda x: comm.all_reduce(x, out=x), "torch": lambda x: dist.all_reduce(x)}
lines = [
    f"{torch.cuda.get_device_name()}, torch {torch.__version__}; medians of {ROUNDS} rounds, in µs",
    "| float32, in place | dlaunch | torch | ratio | dlaunch, to queue | torch, to queue |",
    "|---|---|---|---|---|---|",
]
ratios = []
for label, size in SIZES.items():
    x = torch.zeros(size // 4, device=device)
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for turn in range(ROUNDS + 1):
        for name in sorted(contenders, reverse=turn % 2 == 0):
            samples[name].append(microseconds(contenders[name], x))
    (ours, our_queue), (theirs, their_queue) = (
        map(statistics.median, zip(*got[1:], strict=True))  # the first round only warms up
        for got in samples.values()
    )
    ratios.append(ours / theirs)
    done = f"{ours:,.1f} | {theirs:,.1f} | {ratios[-1]:.3f}"
    lines.append(f"| {label} | {done} | {our_queue:,.1f} | {their_queue:,.1f} |")
if comm.rank == 0:
    print("\n".join(lines), flush=True)
dist.destroy_process_group()
if comm.rank == 0 and max(ratios) > ALLOWED:
    sys.exit(f"dlaunch took up to {max(ratios):.2f} times as long as torch")
