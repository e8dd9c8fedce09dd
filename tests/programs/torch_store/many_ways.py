"""3 ranks initialise in one way after another. The first attempt fails, and leaves keys behind."""

import multiprocessing
import os
import socket
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed import rpc
from torch.distributed.device_mesh import init_device_mesh

RANK, HOST, PORT = int(os.environ["RANK"]), os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


class OwnStore(dist.Store):
    def set(self, key, value):
        self.last = key, value


def default_store():
    return dist.distributed_c10d._get_default_store()._underlying_non_prefix_store


def use(way, port=PORT):
    """It prints whose server it is."""
    store, value = default_store(), torch.ones(1)
    assert not store.check([f"used by {dist.get_rank()}"])
    store.set(f"used by {dist.get_rank()}", "")
    dist.all_reduce(value)
    os.write(1, f"{way}: {value.item():g} {'rank 0' if store.port == port else 'dlaunch'}\n".encode())


def once(way, *args, port=PORT, **options):
    dist.init_process_group("gloo", *args, **options)
    use(way, port)
    if RANK == 0:
        time.sleep(0.4)  # the others are in the next call by then
    dist.destroy_process_group()


def in_child(method):
    child = multiprocessing.get_context(method).Process(target=once, args=(method,))
    child.start()
    child.join()
    assert child.exitcode == 0


if __name__ == "__main__":
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        dist.init_process_group("gloo")
        use("first attempt")
        dist.barrier()
        sys.exit(1)
    in_child("fork")
    in_child("fork")
    once("again")
    (in_python := OwnStore()).multi_set(["key"], ["value"])
    assert in_python.last == ("key", b"value")
    once("tcp", f"tcp://{HOST}:{PORT}", rank=RANK, world_size=3)
    if RANK < 2:
        once("two of them", rank=RANK, world_size=2)
    if RANK == 0:
        socket.create_server(("", PORT)).close()

    init_device_mesh("cpu", (1, 3))
    use("mesh")
    own = dist.TCPStore(HOST, PORT, 3, is_master=RANK == 0, multi_tenant=True)
    own.set(f"own {RANK}", "")
    own.wait(["own 0", "own 1", "own 2"])
    if RANK == 1:
        assert next(dist.rendezvous("env://"))[0].check(["used by 1"])
    rpc.init_rpc(f"worker{RANK}", rank=RANK, world_size=3)
    assert rpc.rpc_sync("worker0", torch.add, (torch.ones(1), 1)).item() == 2
    rpc.shutdown()
    dist.destroy_process_group()

    other = int(os.environ["PADDLE_MASTER"].rpartition(":")[2])  # it is held for the job too
    os.environ["MASTER_PORT"] = str(other)
    once("own port", port=other)
