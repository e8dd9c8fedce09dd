"""gloo under --check-collectives, in a script that knows nothing of dlaunch."""

import contextlib
import sys
import warnings

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_mismatches import assert_in_step, collectives, is_last

warnings.filterwarnings("ignore", category=FutureWarning)
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
odd = torch.bfloat16 if is_last() else torch.float16


@contextlib.contextmanager
def mismatch(*words):
    try:
        yield
    except RuntimeError as error:
        assert all(word in str(error) for word in ("disagree", *words)), error
    else:
        raise AssertionError(f"no error about {words}")


def with_graph_break(x):
    x = 2 * x
    dist.barrier()
    dist.all_reduce(x)
    return x


def right_calls_run_as_before():
    for async_op in (False, True, is_last()):
        for call in collectives(torch.float32, async_op=async_op):
            assert (work := call()) is None or work.wait() is not False
    # Asynchronous calls do not wait for the peers.
    other = dist.new_group()
    works = [
        dist.all_reduce(torch.ones(1), group=g, async_op=True) for g in [None, other][:: 1 if rank else -1]
    ]
    assert all(work.wait() for work in works)
    dist.broadcast(torch.ones(2, 3) if rank else torch.ones(6), 0)
    dist.all_to_all_single(
        torch.ones(rank * size), torch.ones(sum(range(size))), [rank] * size, [*range(size)]
    )
    dist.all_reduce(torch.ones(1, 2) if rank else torch.ones(2))
    dist.all_reduce(torch.eye(3)[rank].to_sparse())
    dist.all_gather_object([None] * size, "x" * rank)
    dist.monitored_barrier()
    with torch.inference_mode(), torch.device("meta"):
        dist.all_reduce(torch.ones(1, device="cpu"))
    assert functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).item() == size
    assert torch.compile(with_graph_break, backend="eager")(torch.ones(1)).item() == 2 * size
    model = DistributedDataParallel(torch.nn.Linear(2, 1), find_unused_parameters=True)
    with model.join():
        for _ in range(2 + rank):
            model(torch.ones(1, 2)).sum().backward()
    assert model.module.bias.grad.item() > 0
    sharded = fully_shard(torch.nn.Linear(2, size), mesh=init_device_mesh("cpu", (size,)))
    sharded(torch.ones(2)).sum().backward()
    assert sharded.bias.grad.full_tensor().tolist() == [1] * size


def blocking_calls_raise_on_all_ranks():
    for call in collectives(odd):
        with mismatch("torch.float16", "torch.bfloat16", "torch_mismatches.py:"):
            call()
    with mismatch("op=SUM", "op=MAX"):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
    with mismatch("root=0", "root=1"):
        dist.broadcast(torch.ones(1), min(rank, 1))
    with mismatch("1 of", "2 of"):
        dist.all_reduce(torch.ones(1 + is_last()))
    with mismatch("shape (2, 3)", "shape (3, 2)"):
        dist.all_reduce(torch.ones(2, 3) if rank else torch.ones(3, 2))
    with mismatch("barrier()", "all_reduce("):
        dist.barrier() if rank else dist.all_reduce(torch.ones(1))
    ends = dist.new_group([0, size - 1])
    if rank == 0 or is_last():
        with mismatch(f"rank {size - 1} at", "torch.bfloat16"):
            dist.all_reduce(torch.ones(1, dtype=odd), group=ends)
    assert_in_step()


right_calls_run_as_before()
blocking_calls_raise_on_all_ranks()
store = dist.distributed_c10d._get_default_store()
assert not [key for key in store.list_keys() if "/call/" in key], store.list_keys()
dist.barrier()
print("all checks passed")
dist.barrier()
if "ddp" in sys.argv:  # whose all-reduces come from C++, and do not wait
    model = DistributedDataParallel(torch.nn.Linear(2, 1).to(odd), init_sync=False)
    model(torch.ones(2, dtype=odd)).backward()
dist.destroy_process_group()
