"""Rank 0's script ends while a thread of gloo's is at work, and will need the GIL once more."""

import hashlib
import threading

import torch
import torch.distributed as dist


def work(_):
    began.set()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 200_000)  # without the GIL
    print("gloo's thread has finished")


dist.init_process_group("gloo")
store, began = dist.distributed_c10d._get_default_store(), threading.Event()
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(work)
    store.set("attached", "")
    began.wait()
else:
    store.wait(["attached"])
    dist.all_reduce(torch.ones(1))
