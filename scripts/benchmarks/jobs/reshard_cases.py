"""A rank of reshard.py: time each conversion in turn with DTensor's, on the same tensors: ROUNDS"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed import tensor as dtensor

import dlaunch
from dlaunch import DistArray, Mesh, Partial, Replicate, Shard

SIZES = {"64 KiB": (128, 10), "16 MiB": (2048, 1)}  # the side of a float32 square, and the calls in a round
R, S0, S1, SUM = Replicate(), Shard(0), Shard(1), Partial("sum")
PEERS = {R: dtensor.Replicate(), S0: dtensor.Shard(0), S1: dtensor.Shard(1), SUM: dtensor.Partial("sum")}
CASES = [
    ([R], [S0]),
    ([S0], [R]),
    ([S1], [R]),
    ([S0], [S1]),
    ([SUM], [R]),
    ([SUM], [S0]),
    ([S0, S1], [S1, S0]),
    ([SUM, S0], [R, S1]),
]

rounds = int(sys.argv[1])
comm = dlaunch.init()
dist.init_process_group("gloo")
grids = {1: [0, 1, 2, 3], 2: [[0, 1], [2, 3]]}
meshes = {axes: (Mesh(grid), dtensor.DeviceMesh("cpu", grid)) for axes, grid in grids.items()}


def seconds(call: Callable[[], torch.Tensor], calls: int) -> float:
    """For one call, on the slowest rank."""
    dist.barrier()  # gloo's sleeps, so a rank that is done takes no core from one that is not
    start = time.perf_counter()
    for _ in range(calls):
        call()
    spent = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
    dist.all_reduce(spent, dist.ReduceOp.MAX)
    return spent.item()


def ours(array: DistArray, target: list) -> torch.Tensor:
    return array.reshard(target).local


def theirs(array: dtensor.DTensor, target: list) -> torch.Tensor:
    return array.redistribute(placements=target).to_local()


for label, (side, calls) in SIZES.items():
    whole = (torch.arange(side * side) % 4093).float().reshape(side, side)
    for source, target in CASES:
        mesh, peer_mesh = meshes[len(source)]
        piece = dlaunch.distribute(whole, mesh, [R if p == SUM else p for p in source]).local
        piece += comm.rank * (SUM in source)
        peer = dtensor.DTensor.from_local(piece, peer_mesh, [PEERS[p] for p in source])
        contenders = {
            "dlaunch": partial(ours, DistArray.from_local(piece, mesh, source), target),
            "torch": partial(theirs, peer, [PEERS[p] for p in target]),
        }
        if not torch.equal(*(call() for call in contenders.values())):  # this warms up too
            sys.exit(f"the results differ for {source} to {target}")
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for turn in range(rounds):
            for name in sorted(contenders, reverse=turn % 2 == 0):
                samples[name].append(seconds(contenders[name], calls))
        if comm.rank == 0:
            medians = {name: statistics.median(got) for name, got in samples.items()}
            print(
                "timed", json.dumps({"size": label, "case": f"{source} to {target}", **medians}), flush=True
            )
dist.destroy_process_group()
