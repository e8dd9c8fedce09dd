"""Checks for arrays in device memory alone, on a stand-in or on real devices."""

import os
import warnings

import numpy as np
from harness import refused
from suite import same

import dlaunch
from dlaunch.collectives import device_engines
from dlaunch.collectives.progress import snapshot


def check_two_ranks_talk_before_the_others_have_touched_a_device(comm, kind):
    group, last = comm.group(reversed(range(comm.size)), ring_id=7), comm.size - 1
    if group.rank == last != 0:
        group.send(kind.make([7], "int16"), 0)
    elif group.rank == 0 != last:
        same(kind, group.recv(last), [7], "int16")
    group.close()


def check_a_host_array_takes_the_cpu_path(comm, kind):
    group, before = comm.group(range(comm.size), ring_id=8), len(device_engines._connected)
    assert group.device == comm.device != "cpu"
    assert group.backend == comm.backend != "mpi"
    assert group.all_reduce(np.ones(2)).tolist() == [comm.size] * 2
    assert len(device_engines._connected) == before
    group.close()


def check_host_and_device_arrays_do_not_mix(comm, kind):
    x, host = kind.make([1, 2], "float32"), np.ones(2, np.float32)
    with refused("out must be", "on cpu"):
        comm.all_reduce(x, out=host)
    if comm.size > 1:
        with refused("cannot concatenate"):
            comm.all_gather(host if comm.rank else x)
        with refused("one kind of device"):
            comm.all_to_all([host if comm.rank else x] * comm.size)
        with refused("one kind of device"):
            comm.all_to_all([x] * (comm.size - 1) + [x if comm.rank else host])
    if comm.rank == 1:
        with refused("NumPy's are on the host"):
            comm.broadcast(host)
    else:
        same(kind, comm.broadcast(x), [1, 2])
    same(kind, comm.all_reduce(x), [comm.size, 2 * comm.size])


def check_a_group_of_one_needs_no_library(comm, kind):
    alone, before = comm.group([comm.rank]), len(device_engines._connected)
    x = kind.make([[1, 2], [3, 4]], "float32")
    same(kind, alone.all_reduce(x, "avg"), [[1, 2], [3, 4]])
    same(kind, alone.all_to_all([kind.swap(x)])[0], [[1, 3], [2, 4]])
    assert len(device_engines._connected) == before


def check_each_call_counts_once_for_the_stall_watch(comm, kind):
    x, (before, _) = kind.make([1], "float32"), snapshot()
    for op in ("sum", "max"):
        comm.all_reduce(x, op)
        comm.all_reduce(x, op, out=x)
    assert snapshot() == (before + 4, None)


def check_a_dropped_split_is_released_once_all_have_dropped_it(comm, kind):
    comm.split(None)
    before, part = len(device_engines._connected), comm.split(0)
    part.all_reduce(kind.make([1], "float32"))
    if comm.rank:
        part = None
    comm.split(None)
    assert len(device_engines._connected) == before + (comm.size > 1)
    part = None
    comm.split(None)
    assert len(device_engines._connected) == before


def check_a_forked_child_leaves_the_library_alone(comm, kind):
    x = kind.make([1], "float32")
    comm.all_reduce(x)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of fork beside threads
        if not (child := os.fork()):
            os._exit(len(device_engines._connected))
    assert os.waitpid(child, 0)[1] == 0


def check_mpi_style_calls_take_device_memory(comm, kind):
    out = kind.make(np.zeros((comm.size, 2)), "float32")
    dlaunch.MPICommunicator(comm).Allgather(kind.make([comm.rank] * 2, "float32"), out)
    same(kind, out, [[rank] * 2 for rank in range(comm.size)])
