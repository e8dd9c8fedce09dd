"""dlaunch.torch.store() beside torch's own TCPStore, then as the store of gloo groups and DDP."""

import gc
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

import dlaunch

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
SHORT = timedelta(milliseconds=50)


def outcomes(store):
    def attempt(call, *arguments):
        try:
            return call(*arguments)
        except dist.DistStoreError:
            return "timed out"

    before = store.num_keys()
    steps = [
        *[("set", "a", "1"), ("set", "a", b"\0\xff"), ("get", "a"), ("add", "n", 5), ("add", "n", -7)],
        *[("get", "n"), ("compare_set", "c", "x", "y"), ("check", ["c"]), ("compare_set", "c", "", "y")],
        *[("compare_set", "c", "x", "z"), ("compare_set", "c", "", "z"), ("compare_set", "c", "y", "")],
        *[("compare_set", "c", "", "w"), ("append", "l", "ab"), ("append", "l", "c"), ("get", "l")],
        *[("multi_set", ["p", "q"], ["1", "2"]), ("multi_get", ["q", "p"]), ("check", ["p", "q"])],
        *[("delete_key", "p"), ("delete_key", "p"), ("check", ["p", "q"]), ("wait", ["q"])],
        *[("wait", ["p"], SHORT), ("has_extended_api",)],
    ]
    seen = [(step, attempt(getattr(store, step[0]), *step[1:]), store.num_keys() - before) for step in steps]
    clone = store.clone()
    gc.collect()
    patience = store.timeout
    clone.set_timeout(SHORT)
    return [*seen, clone.get("q"), attempt(clone.get, "absent"), store.timeout == patience]


if rank == 0:
    for wrap in (lambda store: store, lambda store: dist.PrefixStore("through C++", store)):
        theirs = outcomes(wrap(dist.TCPStore("127.0.0.1", 0, is_master=True)))
        ours = outcomes(wrap(dlaunch.torch.store()))
        assert ours == theirs, [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]]
    dlaunch.torch.store().set("compared", "")
dlaunch.torch.store().wait(["compared"])

del os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
dist.init_process_group("gloo", store=dlaunch.torch.store(), rank=rank, world_size=size)
gc.collect()
for _ in range(50):
    dlaunch.torch.store().append("log", "x")
dist.barrier(dist.new_group(list(range(size))))
assert dlaunch.torch.store().get("log") == b"x" * 50 * size

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
model(torch.tensor([[float(rank)]])).backward()
assert "mpi4py.MPI" not in sys.modules
print("gradient", model.module.weight.grad.item(), flush=True)
dist.barrier()
dist.destroy_process_group()
