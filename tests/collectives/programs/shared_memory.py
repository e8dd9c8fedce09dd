"""Checks of what only the engines over shared memory promise."""

import os
import signal
import threading
import time
from contextlib import nullcontext
from unittest.mock import Mock, patch

import numpy as np
from harness import refused

from dlaunch.collectives.engines.shm.capacity import BUFFER_BYTES
from dlaunch.collectives.group import group_of
from dlaunch.collectives.progress import progress


def segments():
    with open("/proc/self/maps") as maps:
        return [line for line in maps if "/dev/shm/dlaunch-" in line]


def on_mpi_alone(comm, ring_id):
    from dlaunch.collectives.engines.shm import attach

    with patch.object(attach, "_attach", side_effect=OSError) if comm.rank == 1 else nullcontext():
        group = comm.group(range(comm.size), ring_id)
    assert "shared memory" not in repr(group)
    return group


def drawn(rank, count):
    random = np.random.default_rng([rank, count])
    return (random.normal(size=count) * 10.0 ** random.integers(-4, 4, count)).astype(np.float32)


def check_on_one_host_segments_have_no_name_and_go_with_their_group(comm):
    before, open_files = segments(), len(os.listdir("/proc/self/fd"))
    group = comm.group(range(comm.size), ring_id=20)
    group.barrier()
    (made,) = set(segments()) - set(before)
    assert made.endswith("(deleted)\n") and "shared memory" in repr(group)
    assert len(os.listdir("/proc/self/fd")) <= open_files
    group.close()
    assert made not in segments()


def check_on_one_host_every_size_is_summed_in_rank_order_to_the_last_bit(comm):
    per_buffer = BUFFER_BYTES // 4
    edges = (1, 24, 64, (16 << 10) // comm.size, per_buffer // comm.size, per_buffer, 2 * per_buffer)
    for count in sorted({edge + step for edge in edges for step in (-1, 0, 1)} | {5 * per_buffer + 77}):
        parts = [drawn(rank, count) for rank in range(comm.size)]
        total, own = sum(parts[1:], parts[0]), parts[comm.rank]
        assert comm.all_reduce(own).tobytes() == total.tobytes()
        assert comm.reduce_scatter(own).tobytes() == np.array_split(total, comm.size)[comm.rank].tobytes()
        assert comm.broadcast(own, root=count % comm.size).tobytes() == parts[count % comm.size].tobytes()
        uneven = [part[: count * rank // (comm.size - 1)] for rank, part in enumerate(parts)]
        assert comm.all_gather(uneven[comm.rank]).tobytes() == np.concatenate(uneven).tobytes()
        assert comm.all_reduce(own, out=own).tobytes() == total.tobytes()


def check_on_one_host_every_float16_is_widened_and_rounded_as_numpy_does(comm):
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    parts = [np.random.default_rng(rank).permutation(every) for rank in range(comm.size)]
    for rows in (parts, [every] * comm.size):
        wide = np.array(rows, np.float32)
        with np.errstate(all="ignore"):
            total = np.add.accumulate(wide)[-1]
            expected = {"sum": total, "avg": total / comm.size, "max": wide.max(0), "min": wide.min(0)}
            expected = {op: values.astype(np.float16) for op, values in expected.items()}
        for op, values in expected.items():
            np.testing.assert_array_equal(comm.all_reduce(rows[comm.rank], op), values)


def check_a_disagreement_is_caught_on_every_rank_and_harms_nothing(comm):
    x, large = np.ones(4, np.float32), np.ones(BUFFER_BYTES, np.float32)
    for words, usual, odd in [
        (["4 of float32", "4 of int32"], (comm.all_reduce, x), (comm.all_reduce, x.view(np.int32))),
        (["op='sum'", "op='max'"], (comm.all_reduce, x), (comm.all_reduce, x, "max")),
        ([f"{large.size} of", "(0 of"], (comm.all_reduce, large), (comm.all_reduce, x[:0])),
        (["all_reduce(", "barrier()"], (comm.all_reduce, x), (comm.barrier,)),
        (["all_reduce(", "reduce_scatter("], (comm.all_reduce, x), (comm.reduce_scatter, x)),
        (["all_reduce(", ": reduce("], (comm.all_reduce, x), (comm.reduce, x)),
        (["barrier()", "all_to_all()"], (comm.barrier,), (comm.all_to_all, [x] * comm.size)),
        (["all_gather()", ": gather(root=0)"], (comm.all_gather, x), (comm.gather, x)),
        (["gather(root=0)", "gather(root=1)"], (comm.gather, x, 0, 0), (comm.gather, x, 0, 1)),
        (["root=0", "root=1"], (comm.broadcast, x, 0), (comm.broadcast, x, 1)),
        (["differ in shape"], (comm.reduce_scatter, x), (comm.reduce_scatter, x.reshape(1, 4))),
    ]:
        call, *arguments = odd if comm.rank == 1 else usual
        with refused("the ranks disagree", *words):
            call(*arguments)
        assert comm.all_reduce(x).tolist() == [comm.size] * 4
    assert (x == 1).all() and (large == 1).all()


def check_a_waiting_rank_sleeps_and_lets_its_threads_run(comm):
    if comm.rank == 0:
        comm.store.multi_get([f"ran/{rank}" for rank in range(1, comm.size)])
        comm.barrier()
        return
    helper = threading.Timer(0.4, comm.store.set, (f"ran/{comm.rank}", b""))
    helper.start()
    before = time.thread_time()
    comm.barrier()
    assert time.thread_time() - before < 0.04
    helper.join()


def check_mpi_moves_on_while_a_rank_waits_here(comm):
    handle = on_mpi_alone(comm, 23).all_reduce(np.ones(1 << 20), async_op=True)
    if comm.rank == 0:
        handle.wait()
    comm.barrier()
    assert (handle.wait() == comm.size).all()


def check_two_threads_never_use_one_mpi_request(comm):
    """Rank 0 waits for a handle on one thread, just as another, in a barrier, asks after its request."""
    group = on_mpi_alone(comm, 22)
    if comm.rank:
        comm.store.get("both threads wait", timeout=30)
        comm.barrier()
        group.all_reduce(np.ones(1), async_op=True).wait()
        return
    from mpi4py import MPI

    engine, waiting, overlaps = group_of(group).mpi, threading.Event(), []

    class Request(MPI.Request):
        def Get_status(self):
            if waiter.ident is None:
                waiter.start()
            overlaps.append(waiting.wait(0.2))
            return super().Get_status()

        def Test(self):
            comm.store.set("both threads wait", b"")
            if self is posted[-1]:  # the one that moves the data
                waiting.set()
            return super().Test()

    def post(*args):
        posted.append(Request(real.Iallreduce(*args)))
        return posted[-1]

    real, posted = engine.comm, []
    with patch.object(engine, "comm", Mock(Iallreduce=post)):
        handle = group.all_reduce(np.ones(1), async_op=True)
    waiter = threading.Thread(target=handle.wait)
    comm.barrier()
    waiter.join()
    assert overlaps and not any(overlaps) and handle.wait() == comm.size


def check_a_signal_ends_a_wait_and_the_others_are_told(comm):
    group = comm.group(range(comm.size), ring_id=21)

    def interrupt(*_):
        with refused("already in a call"):
            group.barrier()
        raise KeyboardInterrupt

    def signal_once_in_the_call():
        while progress.current != "barrier":
            time.sleep(0.01)
        time.sleep(0.1)  # any moment will do, but mostly it is asleep by then
        os.kill(os.getpid(), signal.SIGUSR1)

    if comm.rank == 0:
        previous = signal.signal(signal.SIGUSR1, interrupt)
        threading.Thread(target=signal_once_in_the_call).start()
        with np.testing.assert_raises(KeyboardInterrupt):
            group.barrier()
        signal.signal(signal.SIGUSR1, previous)
    elif comm.rank == 1:  # it comes late, and the rest are waiting
        comm.store.get("interrupted")
    with refused("rank 0 was interrupted"):
        group.barrier()
    comm.store.set("interrupted", b"")
    group.close()
    comm.group(range(comm.size), ring_id=21).barrier()
