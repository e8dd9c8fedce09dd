"""The "dlaunch" back end beside gloo, in one job of two or more ranks."""

import copy
import os
import re
import sys
import warnings
from datetime import timedelta
from itertools import product

import numpy as np
import torch
import torch.distributed as dist
import torch_call_forms
import torch_mismatches
from harness import refused
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import dlaunch.torch

OP = dist.ReduceOp
warnings.filterwarnings("ignore", category=FutureWarning)  # the calls' older names
dist.init_process_group("dlaunch")
rank, size = dist.get_rank(), dist.get_world_size()
last, after, before = size - 1, (rank + 1) % size, (rank - 1) % size
gloo = dist.new_group(backend="gloo")


def values(*shape, dtype=torch.float32, seed=0):
    """Small integers, so that the order of a sum does not show."""
    return torch.randint(1, 5, shape, generator=torch.Generator().manual_seed(100 * seed + rank)).to(dtype)


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def every_collective(group, async_op, dtype):
    results = []

    def call(function, result, *args, **kwargs):
        work = function(*args, group=group, async_op=async_op, **kwargs)
        assert work.wait() if async_op else work is None
        results.append(result)

    def new(*shape, seed=0):
        return values(*shape, dtype=dtype, seed=seed)

    def several():
        return [new(2, 3, seed=peer) for peer in range(size)]

    for op in (OP.SUM, OP.PRODUCT, OP.MIN, OP.MAX):
        call(dist.all_reduce, x := new(5), x, op)
    call(dist.all_reduce, x := new(), x)
    call(dist.all_reduce, x := new(0), x)
    call(dist.all_reduce, x := new(300_000), x)
    call(dist.broadcast, x := new(7), x, last)
    call(dist.all_gather, xs := several(), xs, new(2, 3))
    call(dist.all_gather_into_tensor, x := new(2 * size, 3), x, new(2, 3))
    call(dist.reduce_scatter, x := new(2, 3), x, several())
    call(dist.reduce_scatter_tensor, x := new(2), x, new(2 * size), OP.MAX)
    x = new(4)
    call(dist.reduce, x if rank == last else None, x, last)
    call(dist.gather, xs := several() if rank == last else None, new(2, 3), xs, last)
    call(dist.scatter, x := new(2, 3), x, several() if rank == last else None, last)
    call(dist.all_to_all_single, x := new(2 * size), x, new(2 * size, seed=1))
    given = list(range(size))
    call(dist.all_to_all_single, x := new(rank * size, 2), x, new(sum(given), 2), [rank] * size, given)
    call(dist.barrier, None)
    return results


def check_collectives_give_what_gloo_gives():
    for async_op, dtype in [(False, torch.float32), (True, torch.int64), (False, torch.bfloat16)]:
        same(every_collective(None, async_op, dtype), every_collective(gloo, async_op, dtype))


def check_every_overload_gives_what_gloo_gives():
    torch_call_forms.compare(dist.group.WORLD, gloo)


def check_ranks_that_disagree():
    torch_mismatches.run_all()


def check_what_gloo_lacks():
    dist.all_reduce(x := torch.tensor([2.0 * rank]), OP.AVG)
    assert x.item() == last
    outputs = [torch.empty(rank, dtype=torch.int64) for _ in range(size)]
    dist.all_to_all(outputs, [torch.full((peer,), rank) for peer in range(size)])
    assert [x.tolist() for x in outputs] == [[peer] * rank for peer in range(size)]
    dist.all_gather(outputs := [torch.empty(peer) for peer in range(size)], torch.full((rank,), 1.0 * rank))
    assert [x.tolist() for x in outputs] == [[peer] * peer for peer in range(size)]


def check_strided_overlapping_and_tracked_tensors():
    for async_op, mode in product((False, True), (torch.enable_grad, torch.inference_mode)):
        with mode():
            x, y = values(4, 6), values(4, 6)
            if work := dist.all_reduce(
                x.requires_grad_(mode is torch.enable_grad).t()[::2], async_op=async_op
            ):
                work.wait()
            dist.all_reduce(part := y[:, ::2].clone(), group=gloo)
            y[:, ::2] = part
            same(x, y)
    whole = torch.full((size,), float(rank))
    dist.all_gather_into_tensor(whole, whole[rank : rank + 1])
    dist.reduce_scatter_tensor(whole[:1], whole)
    assert whole.tolist() == [rank * size, *range(1, size)]
    whole = torch.full((size, 50_000), rank)
    dist.all_to_all_single(whole, whole)
    assert (whole == torch.arange(size)[:, None]).all()


def check_objects():
    dist.all_gather_object(got := [None] * size, "x" * rank)
    assert got == ["x" * peer for peer in range(size)]
    dist.broadcast_object_list(got := [{"from": rank}], last)
    assert got == [{"from": last}]
    dist.gather_object(rank, got := [None] * size if rank == 0 else None)
    assert rank or got == list(range(size))
    dist.scatter_object_list(got := [None], ["y" * peer for peer in range(size)])
    assert got == ["y" * rank]


def check_asynchronous_calls_return_before_the_peers_come():
    other, x, y = dist.new_group(), torch.ones(1), torch.ones(2)
    calls = [(x, None), (y, other)][:: 1 if rank else -1]
    futures = [dist.all_reduce(t, group=group, async_op=True).get_future() for t, group in calls]
    assert [future.then(lambda done: done.value()[0][0].item()).wait() for future in futures] == [size] * 2
    work = dist.barrier(async_op=True) if rank == 0 else None
    if work:
        with refused("barrier timed out after 0.05 s"):
            work.wait(timedelta(seconds=0.05))
        assert not work.is_completed()
    dist.barrier(other)
    assert (work or dist.barrier(async_op=True)).wait()


def check_messages():
    x, y = torch.full((500_000,), rank), torch.empty(500_000, 2, dtype=torch.int64)[:, 0]
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, after), dist.P2POp(dist.irecv, y, before)]):
        work.wait()
    assert (y == before).all()
    sends = [dist.isend(torch.tensor([tag]), after, tag=tag) for tag in (0, 1, 7)]
    dist.gather_object(rank, [None] * size if rank == 0 else None)  # a collective takes none of them
    for tag in (7, 1, 0):
        x = torch.tensor([-1])
        assert dist.recv(x, tag=tag) == before and x.item() == tag
    assert all(work.wait() for work in sends)
    work = dist.irecv(y)
    dist.send(torch.arange(500_000), after)  # too large to end before it is received
    assert work.wait() and y[-1] == 499_999
    dist.barrier()
    for length, words in ((1, "4 bytes arrived for a tensor of 8"), (3, "its tensor is larger")):
        work = dist.isend(torch.ones(length), after)
        with refused(words):
            dist.recv(torch.ones(2), before)
        work.wait()
    work = dist.irecv(x, before)
    with refused("timed out after 0.01 s"):
        work.wait(timedelta(seconds=0.01))
    dist.barrier()
    dist.send(torch.tensor([5]), after)
    assert work.wait() and x.item() == 5


def check_refusals_leave_the_group_usable():
    with refused("ReduceOp.BXOR needs integers"):
        dist.all_reduce(torch.ones(1), OP.BXOR)
    with refused("sparse ones only by all_reduce"):
        dist.broadcast(torch.ones(2).to_sparse(), 0)
    with refused("disagree", "'band'", "'bor'"):
        dist.all_reduce(torch.tensor([1]), OP.BAND if rank else OP.BOR)
    with refused("disagree", "sparse (2,)", "sparse (3,)"):
        dist.all_reduce(torch.ones(2 if rank else 3).to_sparse())
    with refused("average does not fit int64"):
        dist.all_reduce(torch.tensor([1]), OP.AVG)
    with refused(f"output must have {2 * size} elements, not 1"):
        dist.all_gather_into_tensor(torch.ones(1), torch.ones(2))
    with refused("a tag must be", "not -1"):
        dist.isend(torch.ones(1), after, tag=-1)
    with refused("disagree", "expects"):
        dist.gather(torch.ones(1 + (rank == 0)), [torch.ones(2)] * size if rank == 0 else None)
    with refused("disagree", "torch_backend.py"):
        dist.all_reduce(torch.ones(1 + rank))
    try:
        dist.all_reduce(torch.ones(1 + rank), async_op=True).get_future().wait()
    except RuntimeError as error:
        assert re.search(r"disagree.*\n  rank 0 at \S*torch_backend.py:", str(error)), error
    else:
        raise AssertionError("the future hid the error")
    if not (child := os.fork()):
        with refused("forked child"):
            dist.barrier()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()


def check_a_timeout_ends_only_its_group():
    for length in (1, 300_000):
        group = dist.new_group()
        group.set_timeout(timedelta(seconds=0.2 if rank == 0 else 60))
        for _ in range(2 * (rank == 0)):
            with refused("all_reduce timed out after 0.2 s", "torch_backend.py"):
                dist.all_reduce(torch.ones(length), group=group)
        dist.barrier()
        with refused():
            dist.all_reduce(torch.ones(length), group=group)
        dist.destroy_process_group(group)
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == size


def check_a_monitored_barrier_tells_every_rank_and_leaves_the_group_usable():
    for is_late in (False, True):
        if is_late == (rank == last):
            with refused(f"[Rank {rank}]: Rank", "failed to pass monitoredBarrier"):
                dist.monitored_barrier(timeout=timedelta(seconds=0.1))
        dist.barrier()
    dist.monitored_barrier()


def check_subgroups_and_the_users_own_communicator():
    ends, alone = dist.new_group([0, last]), dist.new_group([last])
    comm = dlaunch.init()
    work = dist.all_reduce(x := torch.ones(1), async_op=True)
    assert comm.all_reduce(np.ones(3)).tolist() == [size] * 3
    comm.close()
    assert work.wait() and x.item() == size
    if rank in (0, last):
        dist.broadcast(x := torch.tensor(rank), last, ends)
        assert x.item() == last
        dist.destroy_process_group(ends)
        with refused("destroyed"):
            ends.barrier()
    if rank == last:
        dist.all_gather_into_tensor(x := torch.zeros(2), torch.ones(2), alone)
        assert x.tolist() == [1, 1]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Linear(64, 64), nn.Linear(64, 2))
        self.rare = nn.Linear(2, 2)

    def forward(self, x, rare):
        return self.rare(self.body(x)) if rare else self.body(x)


def trained(model, group, unused=False, hook=None):
    ddp = DistributedDataParallel(
        copy.deepcopy(model), process_group=group, bucket_cap_mb=0.002, find_unused_parameters=unused
    )
    if hook:
        ddp.register_comm_hook(*hook)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.05)
    for step in range(4):
        optimizer.zero_grad()
        ddp(values(6, 8, seed=step), not unused or step == rank).square().mean().backward()
        optimizer.step()
    weights = nn.utils.parameters_to_vector(ddp.parameters()).detach()
    dist.all_gather(everyones := [torch.empty_like(weights) for _ in range(size)], weights, gloo)
    same(everyones, [weights] * size)
    return ddp.module.state_dict()


def check_ddp_trains_as_on_gloo():
    torch.manual_seed(rank)
    model = Model()
    for unused in (False, True):
        torch.testing.assert_close(trained(model, None, unused), trained(model, gloo, unused))
    hooked = [trained(model, group, hook=(group, default_hooks.fp16_compress_hook)) for group in (None, gloo)]
    torch.testing.assert_close(*hooked, rtol=0.01, atol=0.001)
    # Its callbacks wait for further collectives.
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    trained(model, None, hook=(state, powerSGD_hook.powerSGD_hook))


def check_fsdp_trains_as_on_gloo():
    if "fsdp" not in sys.argv:
        return
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.fsdp import fully_shard

    weights = []
    for mesh in (init_device_mesh("cpu", (size,)), DeviceMesh.from_group(gloo, "cpu")):
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(4, 2 * size), mesh=mesh)
        model(values(3, 4)).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        weights.append(model.weight.full_tensor())
    torch.testing.assert_close(*weights)


def check_destroy_and_init_again():
    dist.barrier(gloo)
    dist.destroy_process_group()
    with refused(f"rank 0 of 1, but its launcher made it rank {rank} of {size}"):
        dist.init_process_group("dlaunch", store=dist.HashStore(), rank=0, world_size=1)
    dist.init_process_group("dlaunch", store=dlaunch.torch.store(), rank=rank, world_size=size)
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == size and dist.get_backend() == "dlaunch"
    dist.all_reduce(torch.ones(100_000), async_op=True)  # exiting completes it


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
print("all checks passed")
