"""Uses the store in several ways, and then says whether it is connected to the store's port, argv[1]."""

import os
import sys

import psutil

import dlaunch
from dlaunch.store import StoreTimeout

comm = dlaunch.init()
store, rank, size = comm.store, comm.rank, comm.size
odd_or_even = comm.split(rank % 2)
assert odd_or_even.all_gather_object(rank) == list(range(rank % 2, size, 2))

for turn in range(20):  # the news of a write travels by MPI, where the relays cannot see it
    if rank == turn % size:
        store.set("turn", b"%d" % turn)
    comm.barrier()
    assert store.get("turn") == b"%d" % turn
    comm.barrier()

if not (child := os.fork()):
    store.add("children")
    os._exit(0)
os.waitpid(child, 0)
store.barrier("all", rank, size)
assert store.get("children") == b"%d" % size

if rank != size - 2:
    try:
        store.barrier("all", rank, size, timeout=2)
    except StoreTimeout as timeout:
        print("missing", timeout.missing)
ports = {each.raddr.port for each in psutil.Process().net_connections() if each.raddr}
print("direct", int(sys.argv[1]) in ports)
store.barrier("end", rank, size)
