"""Checks of groups, bootstraps, life cycle and NumPy's oddities. The last one closes the world."""

import os
import pickle
import socket
import sys
import threading
import time

import numpy as np
from harness import refused

import dlaunch
from dlaunch.collectives.bootstrap.unified import ID_KEYS
from dlaunch.collectives.environment import JobEnvironment
from dlaunch.collectives.flags import UNIFIED_COMM
from dlaunch.collectives.progress import snapshot
from dlaunch.store import StoreTimeout, connect
from dlaunch.store.address import split_host_port


def count(comm):
    return comm.all_reduce(np.ones(1)).item()


def check_init_gives_the_same_world_each_time(comm):
    assert dlaunch.init() is comm is comm.group(range(comm.size))
    assert comm.all_gather_object((comm.rank, comm.local_rank)) == [(r, r) for r in range(comm.size)]
    assert (comm.local_size, str(comm.device), comm.backend) == (comm.size, "cpu", "mpi")
    assert ("mpi4py.MPI" in sys.modules) == (comm.size > 1)


def check_the_flag_decides_whether_ids_travel_by_store_or_by_endpoint(comm):
    if comm.size == 1:
        return
    job, unified = JobEnvironment.current(), dlaunch.get_flags(UNIFIED_COMM)[UNIFIED_COMM]
    with connect(job.store_url, token=job.token) as root, socket.socket() as probe:
        ids = root.prefixed(job.key_prefix).prefixed(ID_KEYS)
        for group in (comm, comm.split(0), comm.group(range(comm.size), ring_id=9)):
            try:
                stored = len(ids.get(f"mpi/{group._group.name}", timeout=0)) == 16
            except StoreTimeout:
                stored = False
            assert stored == unified
        assert (probe.connect_ex(split_host_port(job.endpoint)) == 0) == (not unified)


def check_the_store_is_shared(comm):
    comm.store.set(f"from/{comm.rank}", b"%d" % comm.rank)
    assert comm.store.multi_get([f"from/{r}" for r in range(comm.size)]) == [
        b"%d" % r for r in range(comm.size)
    ]


def check_objects_travel_and_an_unpicklable_one_raises_on_all(comm):
    assert comm.broadcast_object({"rank": comm.rank}, root=comm.size - 1) == {"rank": comm.size - 1}
    assert comm.all_gather_object("x" * 999 * comm.rank) == ["x" * 999 * r for r in range(comm.size)]
    assert comm.broadcast_object(None) is None
    for call in (comm.broadcast_object, comm.all_gather_object):
        with refused("cannot pickle"):
            call(threading.Lock() if comm.rank == 0 else 1)
    with refused("its process"):
        pickle.dumps(comm)


def check_foreign_byte_order_and_unaligned_or_read_only_memory_work(comm):
    expected = [0, comm.size, 2 * comm.size]
    swapped = np.arange(3, dtype=">f4" if comm.rank == 0 else "<f4")
    unaligned = np.frombuffer(b"\0" + np.arange(3, dtype="f4").tobytes(), "f4", offset=1)
    for x in (swapped, unaligned, np.frombuffer(np.arange(3, dtype="f4").tobytes(), "f4")):
        y = comm.all_reduce(x)
        assert (y.tolist(), y.dtype) == (expected, x.dtype)
        assert comm.broadcast(x).tolist() == [0, 1, 2]
    assert comm.all_reduce(swapped, out=swapped).tolist() == expected
    assert comm.all_reduce(np.float32(1)) == comm.size
    with refused("read-only"):
        comm.all_reduce(unaligned, out=unaligned)


def check_arrays_that_are_not_plain_numbers_are_refused(comm):
    class OnDevice:
        __cuda_array_interface__ = None

    for words, x in {
        "dtype object": np.array([None]),
        "dtype str": np.array(["a"]),
        "mask": np.ma.array([1.0]),
        "device memory": OnDevice(),
    }.items():
        with refused(words):
            comm.all_reduce(x)


def check_groups_are_cached_by_ranks_and_ring(comm):
    backwards = list(reversed(range(comm.size)))
    group = comm.group(backwards, ring_id=1)
    assert group.rank == comm.size - 1 - comm.rank
    assert group is comm.group(np.array(backwards), ring_id=1)
    assert group is not comm.group(backwards, ring_id=2)
    assert group.group(backwards) is comm  # ranks count within the communicator that is asked
    assert count(comm.group([comm.rank])) == 1
    for words, ranks in {"is not in": [], "repeat": [0, 0], "0 to": [comm.size], "list": 3}.items():
        with refused(words):
            comm.group(ranks)


def check_a_message_waits_for_its_own_recv_on_its_own_ring(comm):
    other = comm.group(range(comm.size), ring_id=3)
    if comm.rank == 1:
        comm.send(np.array(1), 0)
        other.send(np.array(2), 0)
    assert [y.item() for y in comm.all_to_all([np.array(7)] * comm.size)] == [7] * comm.size
    if comm.rank == 0 and comm.size > 1:
        assert (other.recv(1), comm.recv(1)) == (2, 1)


def check_each_split_is_independent(comm):
    first, second = comm.split(0), comm.split(0)
    first.close()
    assert count(second) == count(second.split(5)) == count(comm) == comm.size
    rest = comm.split(None if comm.rank == 0 else 1)
    assert rest is None if comm.rank == 0 else count(rest) == comm.size - 1
    with refused("color must be an integer"):
        comm.split("red" if comm.rank == 0 else 0)


def check_a_closed_group_refuses_calls_and_can_be_made_again(comm):
    group = comm.group(range(comm.size), ring_id=4)
    handle = group.all_reduce(np.ones(1), async_op=True)
    group.close()
    group.close()
    assert handle.wait() == comm.size
    for call in (group.barrier, lambda: count(group), lambda: group.group([group.rank])):
        with refused("closed"):
            call()
    assert count(comm.group(range(comm.size), ring_id=4)) == comm.size


def check_progress_counts_each_call_once_and_names_the_wait(comm):
    before, _ = snapshot()
    count(comm)
    comm.all_reduce(np.ones(4)[::2])
    comm.split(0)
    assert snapshot() == (before + 3, None)
    waits = {"barrier": comm.barrier, "all_reduce": lambda: count(comm)}
    waits["group"] = lambda: comm.group(range(comm.size), ring_id=5)
    waits["split"] = lambda: comm.split(0)
    for name, wait in waits.items() if comm.size > 1 else ():
        if comm.rank == 0:
            waiter = threading.Thread(target=wait)
            waiter.start()
            while snapshot()[1] != name:
                time.sleep(0.001)
            comm.store.set(f"seen/{name}", b"")
            waiter.join()
        else:
            comm.store.get(f"seen/{name}", timeout=30)
            wait()


def check_every_step_that_can_block_is_named_while_it_runs(comm):
    group, seen = comm.group(range(comm.size), ring_id=6), {}

    def spied(function):
        def call(*args):
            seen[function.__name__] = snapshot()[1]
            return function(*args)

        return call

    for name in ("send", "recv", "close"):
        setattr(group._host, name, spied(getattr(group._host, name)))
    handle = group.all_reduce(np.ones(1), async_op=True)
    handle._wait, waiting = spied(handle._wait), handle._wait.__name__
    handle.wait()
    expected = {waiting: "all_reduce", "close": "close"}
    if comm.rank == 0 and comm.size > 1:
        group.send(np.ones(1), 1)
        expected["send"] = "send"
    elif comm.rank == 1:
        group.recv(0)
        expected["recv"] = "recv"
    group.close()
    assert (seen, snapshot()[1]) == (expected, None)


def check_a_forked_child_is_refused(comm):
    if comm.size > 1 and comm.rank == 0:
        if (child := os.fork()) == 0:
            status = 1
            try:
                with refused("forked"):
                    comm.barrier()
                with refused("forked"):
                    dlaunch.init()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0


def check_mpi_style_calls_count_their_bytes(comm):
    n, mpi = comm.size, sys.modules.get("mpi4py.MPI")
    for inner, maximum in [(comm, "max"), *([(mpi.COMM_WORLD, mpi.MAX), (comm, mpi.MAX)] if mpi else [])]:
        wrapped = dlaunch.MPICommunicator(inner)
        assert (wrapped.Get_rank(), wrapped.Get_size()) == (comm.rank, n)
        wrapped.Barrier()
        small, large = np.full(2, comm.rank), np.empty((n, 2), int)
        wrapped.Allgather(small, large)
        assert large.tolist() == [[rank, rank] for rank in range(n)]
        assert wrapped.total_bytes_transferred == (16 + 16 * n) * (n - 1)
        wrapped.Reduce_scatter(large, small)
        assert small.tolist() == [n * comm.rank] * 2
        wrapped.Allreduce(small, large[0], op=maximum)
        assert large[0].tolist() == [n * (n - 1)] * 2
        with refused("elements"):
            wrapped.Allgather(small, np.empty(2 * n + 1, int))
        with refused("int64", "float64"):
            wrapped.Allreduce(small, np.empty(2))
        assert wrapped.total_bytes_transferred == (2 * (16 + 16 * n) + 2 * 16) * (n - 1)
        half = wrapped.Split(key=-comm.rank, color=comm.rank % 2)
        assert half.total_bytes_transferred == 0
        assert half.Get_rank() == (n - 1 - comm.rank) // 2
        assert wrapped.Split(color=None) is None
        assert wrapped.Split(0, -comm.rank).Get_rank() == n - 1 - comm.rank


def check_closing_the_world_closes_all_and_init_makes_a_new_one(comm):
    part = comm.split(0)
    if comm.rank == 1:
        time.sleep(0.3)  # so that rank 0 offers the new world's id while this rank still has the old one
    comm.close()
    for call in (comm.barrier, part.barrier, lambda: comm.store):
        with refused("closed"):
            call()
    again = dlaunch.init()
    assert count(again) == count(again.split(0)) == comm.size
    again.all_reduce(np.ones(1 << 18), async_op=True)  # neither awaited nor closed: the exit must be clean
