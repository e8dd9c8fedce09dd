"""Checks of the pipelines, on one host or several."""

import hashlib
import time

import numpy as np
from harness import refused
from shared_memory import drawn
from suite import ops_for, reduced, sample

from dlaunch.collectives.engines.shm.capacity import BUFFER_BYTES
from dlaunch.collectives.group import group_of

FLOATS = BUFFER_BYTES // 4


def scattered(comm):
    """Neighbours in it are on different hosts, if there are several."""
    return comm.group(sorted(range(comm.size), key=lambda rank: (rank % 3, -rank)))


def check_every_size_is_right_among_scattered_ranks(comm):
    group = scattered(comm)
    edges = (FLOATS // 4, FLOATS // 2, FLOATS, 2 * FLOATS)
    for count in (1, *(edge + step for edge in edges for step in (-16, 0, 1)), 9 * FLOATS + 77):
        parts = [np.arange(count, dtype=np.float32) % 1009 * (rank + 1) for rank in range(group.size)]
        total, own, root = sum(parts), parts[group.rank], count % group.size
        assert (group.all_reduce(own) == total).all()
        assert (group.reduce_scatter(own) == np.array_split(total, group.size)[group.rank]).all()
        np.testing.assert_equal(group.reduce(own, root=root), total if group.rank == root else None)
        assert (group.broadcast(own, root) == parts[root]).all()
        uneven = [part[: count * (rank % 3) // 4] for rank, part in enumerate(parts)]
        assert (group.all_gather(uneven[group.rank]) == np.concatenate(uneven)).all()
        taken = group.all_to_all([own[: count * peer // group.size] for peer in range(group.size)])
        assert all(
            (x == part[: count * group.rank // group.size]).all()
            for x, part in zip(taken, parts, strict=True)
        )
        assert (group.all_reduce(own, out=own) == total).all()


def check_results_that_go_past_the_cache_are_right_at_any_alignment(comm):
    count = 17 * FLOATS + 3
    x, room = np.arange(count, dtype=np.float32) % 1009, np.full(count + 2, -1, np.float32)
    comm.all_reduce(x, out=room[1:-1])
    assert (room[1:-1] == x * comm.size).all() and room[0] == room[-1] == -1


def check_widened_and_averaged_dtypes_span_chunks(comm):
    shape = (FLOATS + 5,)
    for dtype in ("float16", "complex128"):
        x = sample(comm.rank, shape, dtype)
        for op in ops_for(dtype):
            expected = reduced(comm.size, shape, dtype, op)
            assert (comm.all_reduce(x, op) == expected).all(), (dtype, op)
            assert (comm.reduce_scatter(x, op) == np.array_split(expected, comm.size)[comm.rank]).all()


def check_all_get_the_same_bits_whoever_comes_late(comm):
    for count in (5, FLOATS // 8, 5 * FLOATS + 1):
        x, digests = drawn(comm.rank, count), set()
        for late in range(comm.size):
            time.sleep(0.003 * (comm.rank == late))
            total = comm.all_reduce(x, async_op=True).wait() if late % 2 else comm.all_reduce(x)
            digests.add(hashlib.sha256(total).digest())
        assert len(set().union(*comm.all_gather_object(digests))) == 1


def check_an_asynchronous_call_ends_while_the_rank_only_computes(comm):
    x = np.ones(8 * FLOATS, np.float32)
    handle, deadline = comm.all_reduce(x, out=x, async_op=True), time.monotonic() + 60
    while x.min() != comm.size:
        assert time.monotonic() < deadline
    assert handle.wait() is x


def check_blocking_calls_take_their_turn_behind_asynchronous_ones(comm):
    for number in range(20):
        handle = comm.all_reduce(np.full(3, number), async_op=True)
        if comm.rank % 2:
            handle.wait()
        assert comm.all_reduce(np.full(3, -1))[0] == -comm.size
        assert handle.wait()[0] == number * comm.size


def check_asynchronous_calls_that_differ_name_their_lines_and_harm_nothing(comm):
    x = np.ones(2 * FLOATS + (comm.rank == comm.size - 1), np.float32)
    handle, after = comm.all_reduce(x, out=x, async_op=True), comm.all_reduce(np.ones(1), async_op=True)
    with refused("the ranks disagree", "large_arrays.py:", f"all_reduce({2 * FLOATS + 1} of float32"):
        handle.wait()
    assert (x == 1).all() and after.wait() == comm.size


def check_a_transfer_whose_ends_differ_moves_nothing(comm):
    from dlaunch.collectives.arrays.buffer import Buffer

    group, data = comm.split(0), bytearray(b"same")
    sends = {1: Buffer.over(b"other")} if comm.rank == 0 else {}
    with refused():
        group_of(group).run(
            "exchange", group_of(group).host.exchange, sends, {0: Buffer.over(data)} if comm.rank == 1 else {}
        )
        group.barrier()  # the other hosts hear of it here
    assert data == b"same"
    group.close()
