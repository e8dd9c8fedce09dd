"""Our back end beside another device's. torch's spare device type stands in for an accelerator."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import refused
from torch._C import _distributed_c10d as c10d
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import dlaunch.torch
from dlaunch.torch.cpu_backend import CpuBackend
from dlaunch.torch.group import DlaunchProcessGroup
from dlaunch.torch.job_store import TorchStore
from dlaunch.torch.work import Work

_setup_privateuseone_for_python_backend()
CPU, OTHER = torch.device("cpu"), torch.device("privateuseone")
# Whatever else torch's classes have, ours must define, if only to refuse it.
INHERITED = {
    dist.ProcessGroup: {
        *("rank", "size", "name", "_id", "unbox", "bound_device_id", "_register_backend"),
        *("_set_default_backend", "_get_backend_name", "group_name", "_set_group_name", "group_desc"),
        "_set_group_desc",
    },
    dist.Work: {"synchronize", "block_current_stream", "unbox"},
    dist.Store: {"timeout", "set_timeout", "barrier"},
}


@torch.library.impl("aten::empty.memory_format", "privateuseone")
def empty(size, dtype=None, **_):
    return torch._C._acc.create_empty_tensor(tuple(size), dtype or torch.float32)


def methods(kind):
    return {
        name
        for name, value in vars(kind).items()
        if isinstance(value, property | staticmethod) or (callable(value) and not isinstance(value, type))
        if not name.startswith(("__", "_pybind11"))
    }


def check_no_method_of_torchs_is_overlooked():
    for ours in (DlaunchProcessGroup, Work, TorchStore):
        (theirs,) = ours.__bases__
        assert methods(theirs) - set(vars(ours)) == INHERITED[theirs], methods(theirs) - set(vars(ours))
    assert methods(c10d.Backend) <= set(vars(CpuBackend)) | methods(dist.ProcessGroup)
    alone = dist.new_group(backend="dlaunch")
    own = alone._get_backend(CPU)
    for call in (
        *(alone.merge_remote_group, alone._wait_for_pending_works, alone._enable_collectives_timing),
        *(alone._register_on_completion_hook, own.shrink, own.suspend, own.resume, own.memory_stats),
        *(own.allocate_tensor, lambda: own.mem_allocator, alone.barrier().get_future_result),
    ):
        with refused("does not support"):
            call()
    with refused("no back end for tensors on privateuseone", "cpu:dlaunch,cuda:nccl"):
        dist.all_reduce(torch.empty(1, device=OTHER), group=alone)
    dlaunch.torch.store().barrier("all", size)


def assert_routes(group):
    assert {device.type for device in group._device_types} == {"cpu", OTHER.type}
    assert [group._get_backend(device).name() for device in (CPU, OTHER)] == ["dlaunch", "gloo"]
    work = group.allreduce(x := torch.ones(1))
    assert isinstance(work, Work) and work.wait() and x.item() == group.size()
    gloo, options = group._get_backend(OTHER), c10d.BarrierOptions()
    calls, options.device = gloo._get_sequence_number_for_group(), OTHER
    assert group.barrier(options).wait() and gloo._get_sequence_number_for_group() == calls + 1
    with pytest.raises(RuntimeError, match=r"ProcessGroupGloo::allreduce: unsupported device type"):
        group.allreduce(torch.empty(1, device=OTHER))


def check_each_device_has_its_back_end():
    assert_routes(dist.group.WORLD)
    assert_routes(dist.new_group())
    assert_routes(dist.new_group(backend=f"{OTHER.type}:gloo,cpu:dlaunch"))
    assert_routes(dist.group.WORLD.split_group([0, 1], group_name="part"))
    dist.group.WORLD.set_timeout(timedelta(seconds=77))
    assert [dist.group.WORLD._get_backend(each).options._timeout.seconds for each in (CPU, OTHER)] == [77] * 2
    batch = [
        dist.P2POp(dist.isend, torch.tensor(rank), 1 - rank),
        dist.P2POp(dist.irecv, x := torch.tensor(9), 1 - rank),
    ]
    assert all(work.wait() for work in dist.batch_isend_irecv(batch)) and x.item() == 1 - rank
    dist.all_gather_object(got := [None] * size, rank)
    assert got == [0, 1]
    dist.monitored_barrier()


def check_wrong_pairs():
    with refused("is for the CPU, not cuda"):
        dist.new_group(backend="cpu:gloo,cuda:dlaunch")
    if not dist.is_nccl_available():
        with pytest.raises(RuntimeError, match="NCCL built in"):
            dist.new_group(backend="cpu:dlaunch,cuda:nccl")


dist.init_process_group(f"cpu:dlaunch,{OTHER.type}:gloo")
rank, size = dist.get_rank(), dist.get_world_size()
for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
dist.barrier()
dist.destroy_process_group()
print("all checks passed")
