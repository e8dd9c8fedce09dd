"""A rank under any launcher: guest.py [torch-first | torch-last]. It prints its place."""

import os
import subprocess
import sys

import numpy as np

import dlaunch
from dlaunch.collectives.group import group_of


def use_torch():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == dist.get_world_size() > 1
    dist.destroy_process_group()


if "torch-first" in sys.argv:
    use_torch()
comm = dlaunch.init(timeout=80)
if "torch-last" in sys.argv:
    use_torch()
rank, size = comm.rank, comm.size

for unified in (False, True):
    dlaunch.set_flags({"FLAGS_dynamic_static_unified_comm": unified})
    assert (comm.all_reduce(np.full(100_000, rank)) == sum(range(size))).all()
    assert comm.split(rank % 2).all_gather_object(rank) == list(range(rank % 2, size, 2))
    if rank in (0, size - 1):
        assert comm.group([size - 1, 0], ring_id=int(unified)).broadcast_object(rank) == size - 1
comm.store.set(f"from/{rank}", b"%d" % rank)
assert comm.store.multi_get(f"from/{other}" for other in range(size)) == [b"%d" % n for n in range(size)]
(shm_prefix,) = set(comm.all_gather_object(comm._registry.context.shm_prefix))

if rank == 0:
    code = "import dlaunch; dlaunch.init(timeout=5)"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "only inherited the variables of rank 0" in child.stderr, child.stderr

hosts, nodes = comm.all_gather_object(os.uname().nodename), group_of(comm).topology.nodes
assert [host == hosts[rank] for host in hosts] == [node == nodes[rank] for node in nodes]

comm.close()
comm = dlaunch.init()
places = comm.all_gather_object(f"{os.uname().nodename}:{comm.local_rank}/{comm.local_size}")
if rank == 0:
    from mpi4py import MPI

    assert MPI.COMM_WORLD.size == size
    print(
        f"places={' '.join(places)}; on {comm.device} by {MPI.get_vendor()[0]}; shm={shm_prefix}", flush=True
    )
