"""One group of torch's, with dlaunch's back end for host tensors and the maker's for the device's."""

import torch
import torch.distributed as dist

import dlaunch.torch  # noqa: F401 (it registers the back end)

# isort: split
from own_device import take_torch_device

device, theirs = take_torch_device()
backend = "dlaunch" if device == "cpu" else f"cpu:dlaunch,{torch.device(device).type}:{theirs}"
dist.init_process_group(backend)
rank, size = dist.get_rank(), dist.get_world_size()


def check_calls_take_tensors_on(place, group):
    x = torch.full((1000,), rank + 1.0, device=place)
    dist.all_reduce(x, group=group, async_op=True).wait()
    assert x.tolist() == [size * (size + 1) / 2] * 1000, f"all_reduce on {place} gave {x[0]}"
    own, parts = torch.tensor([rank], device=place), [torch.tensor([-1], device=place) for _ in range(size)]
    dist.all_gather(parts, own, group)
    assert torch.cat(parts).tolist() == list(range(size)), f"all_gather on {place} gave {parts}"
    dist.broadcast(own, size - 1, group)
    assert own.item() == size - 1, f"broadcast on {place} gave {own}"
    after, before = (rank + 1) % size, (rank - 1) % size
    ring = [dist.P2POp(dist.isend, parts[rank], after, group), dist.P2POp(dist.irecv, own, before, group)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert own.item() == before, f"batch_isend_irecv on {place} gave {own}"


for group in (None, dist.new_group()):
    for place in dict.fromkeys(["cpu", device]):
        check_calls_take_tensors_on(place, group)
    dist.all_gather_object(ranks := [None] * size, rank, group)
    assert ranks == list(range(size)), f"all_gather_object gave {ranks}"
    dist.barrier(group)

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False, device=device))
for _ in range(3):  # the second step regroups the buckets
    model.zero_grad()
    model(torch.tensor([[2.0 * rank]], device=device)).sum().backward()
    gradient = model.module.weight.grad.item()
    assert abs(gradient - (size - 1)) < 1e-4, f"DDP's gradient is {gradient}, not {size - 1}"
if rank == 0:
    print(f'saw: collectives, messages, a new group and DDP on `"{backend}"`', flush=True)
dist.destroy_process_group()
