"""A rank that times torch's all-reduce and a DDP step on dlaunch's back end and on gloo, in turn.

With --steps-only it leaves out the all-reduces.
"""

import json
import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from host_all_reduce import SIZES, Contender, measure
from torch import nn

import dlaunch.torch  # noqa: F401

WIDTH, LAYERS, BATCH = 1024, 4, 32
WARM_STEPS, ROUNDS, STEPS = 2, 7, 2


def all_reduce(group: Any) -> Contender:
    def repeat(x: Any, y: Any, calls: int) -> None:
        # torch reduces in place, so all but the last call sum zeros, which cannot overflow.
        tensor = torch.from_numpy(y).zero_()
        for _ in range(calls - 1):
            dist.all_reduce(tensor, group=group)
        dist.all_reduce(tensor.copy_(torch.from_numpy(x)), group=group)

    return Contender(dist.get_rank(), dist.get_world_size(), repeat)


class Training:
    def __init__(self, group: Any) -> None:
        torch.manual_seed(0)
        layers = [layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
        self.model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), process_group=group)
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self._batch = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank()))

    def seconds_a_step(self, steps: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            self._optimizer.zero_grad()
            self.model(self._batch).square().mean().backward()
            self._optimizer.step()
        dist.barrier()
        return (time.perf_counter() - start) / steps


def measure_steps(groups: dict[str, Any]) -> dict[str, float]:
    trainings = {name: Training(group) for name, group in groups.items()}
    samples: dict[str, list[float]] = {name: [] for name in groups}
    for training in trainings.values():
        training.seconds_a_step(WARM_STEPS)  # DDP rebuilds its buckets after the first
    for turn in range(ROUNDS):
        for name in sorted(groups, reverse=turn % 2 == 0):
            samples[name].append(trainings[name].seconds_a_step(STEPS))
    ours, theirs = (training.model.parameters() for training in trainings.values())
    if not all(torch.allclose(a, b, atol=1e-5) for a, b in zip(ours, theirs, strict=True)):
        sys.exit("the two back ends trained different weights")
    return {name: statistics.median(got) for name, got in samples.items()}


if __name__ == "__main__":
    dist.init_process_group("dlaunch")
    groups = {"dlaunch": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    contenders = {name: all_reduce(group) for name, group in groups.items()}
    sizes = () if "--steps-only" in sys.argv else SIZES
    results = {str(nbytes): measure(contenders, nbytes) for nbytes in sizes}
    results["step"] = measure_steps(groups)
    if dist.get_rank() == 0:
        print(f"seconds {json.dumps(results)}")
    dist.destroy_process_group()
