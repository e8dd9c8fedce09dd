"""For split.py: torch's ways to wait, and what a script could see of their wrappers."""

import pickle
import traceback

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.nn.parallel import DistributedDataParallel

import dlaunch.torch  # noqa: F401

dist.init_process_group("gloo")
ours, mesh, x = dist.new_group(backend="dlaunch"), init_device_mesh("cpu", (2,)), torch.ones(2, 4)


class Lagging(torch.utils.data.Dataset):
    def __init__(self, lag):
        self.lag = lag

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.lag()
        return index


def ddp(*layers, **options):
    return DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), *layers), **options)


def kinds(lag):
    def after_lag(call):
        return lambda: (lag(), call())

    def trained(model):
        return after_lag(lambda: model(x).sum().backward())

    yield "all_reduce", after_lag(lambda: dist.all_reduce(x))
    yield "future", after_lag(lambda: dist.all_reduce(x, async_op=True).get_future().wait())
    yield "DTensor", after_lag(lambda: DTensor.from_local(x, mesh, [Partial()]).full_tensor().sum())
    yield "DDP", trained(ddp())
    yield "DDP with buffers", trained(ddp(torch.nn.BatchNorm1d(4)))
    yield "FSDP", trained(fully_shard(torch.nn.Linear(4, 4), mesh=mesh))
    yield "our back end", after_lag(lambda: dist.all_reduce(x, group=ours))
    yield "our back end's handle", after_lag(lambda: dist.all_reduce(x, group=ours, async_op=True).wait())
    yield "DDP on our back end", trained(ddp(process_group=ours))

    lagging = ddp()
    lagging.module[0].weight.register_hook(lambda _: lag())
    yield "a slow backward", lambda: lagging(x).sum().backward()
    first, second, local = ddp(), ddp(), torch.nn.Linear(4, 4)
    yield "two models", after_lag(lambda: [model(x).sum().backward() for model in (first, local, second)])
    batches = iter(torch.utils.data.DataLoader(Lagging(lag)))
    yield "loader", lambda: (next(batches), dist.barrier())


def observe():
    torch.manual_seed(0)
    torch._dynamo.reset()
    counters.clear()
    model, batches = ddp(), iter(torch.utils.data.DataLoader(torch.rand(8, 4), batch_size=2))
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        loss = model(next(batches)).square().sum()
        loss.backward()
        dist.all_reduce(loss.detach(), async_op=True).wait()
        optimizer.step()

    compiled = torch.compile(step, backend="eager")
    for _ in range(3):
        compiled()
    with torch.profiler.profile() as profiler:
        step()
    return {
        "weights": model.module[0].weight.tolist(),
        "graphs": [dict(counters["stats"]), sum(counters["graph_break"].values())],
        "profile": sorted(event.name for event in profiler.events()),
        "pickles": [len(pickle.dumps(optimizer)), pickle.dumps(type(batches).__next__).hex()],
        "tracebacks": [
            frames_of(lambda: next(iter(torch.utils.data.DataLoader(Lagging(lambda: 1 / 0))))),
            frames_of(lambda: torch.ones(1).backward()),
        ],
    }


def frames_of(failing):
    try:
        failing()
    except (ZeroDivisionError, RuntimeError) as error:
        return [frame.name for frame in traceback.extract_tb(error.__traceback__)]
