"""Calls in which the last rank goes its own way: other terms, a refused argument, an interruption."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from harness import refused


def collectives(dtype, length=2, **how):
    rank, size = dist.get_rank(), dist.get_world_size()

    def new(pieces=1):
        return torch.ones(pieces * length, dtype=dtype)

    def several():
        return [new() for _ in range(size)]

    return [
        lambda: dist.all_reduce(new(), **how),
        lambda: dist.reduce(new(), 0, **how),
        lambda: dist.broadcast(new(), 0, **how),
        lambda: dist.all_gather(several(), new(), **how),
        lambda: dist.all_gather_into_tensor(new(size), new(), **how),
        lambda: dist.reduce_scatter(new(), several(), **how),
        lambda: dist.reduce_scatter_tensor(new(), new(size), **how),
        lambda: dist.gather(new(), several() if rank == 0 else None, 0, **how),
        lambda: dist.scatter(new(), several() if rank == 0 else None, 0, **how),
        lambda: dist.all_to_all(several(), several(), **how),
        lambda: dist.all_to_all_single(new(size), new(size), **how),
        lambda: dist.all_reduce_coalesced(several(), **how),
    ]


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def assert_in_step(group=None):
    dist.all_reduce(x := torch.tensor([7.0]), group=group)
    assert x.item() == 7 * dist.get_world_size()


def dtypes_that_differ():
    for async_op in (False, True):
        for call in collectives(torch.bfloat16 if is_last() else torch.int16, async_op=async_op):
            try:
                call().wait()
            except (ValueError, RuntimeError) as error:  # a future turns ours into a RuntimeError
                assert "bfloat16" in str(error) and "int16" in str(error), error
            else:
                raise AssertionError("no error")
    assert_in_step()


def sizes_ops_roots_and_calls_that_differ():
    rank, size = dist.get_rank(), dist.get_world_size()
    op, root = (dist.ReduceOp.MAX, size - 1) if is_last() else (dist.ReduceOp.SUM, 0)
    x, xs = torch.ones(2), list(torch.ones(size, 2))
    uneven = [torch.ones(2 if peer == is_last() else 1) for peer in range(size)]  # of the same total
    for async_op in (False, True):
        for function, *arguments in [
            *((call,) for call in collectives(torch.float32, 2 + is_last(), async_op=async_op)),
            (dist.all_reduce, x, op),
            (dist.reduce, x, 0, op),
            (dist.reduce_scatter, x, xs, op),
            (dist.reduce_scatter_tensor, x, torch.cat(xs), op),
            (dist.all_reduce_coalesced, xs, op),
            (dist.reduce, x, root),
            (dist.broadcast, x, root),
            (dist.gather, x, xs if rank == root else None, root),
            (dist.scatter, x, xs if rank == root else None, root),
            (dist.all_gather, uneven, uneven[rank]),
            (dist.reduce_scatter, uneven[rank], uneven),
            (dist.broadcast, x, 0) if is_last() else (dist.all_reduce, x),
        ]:
            try:
                work = function(*arguments, async_op=async_op) if arguments else function()
                assert not async_op or work.wait()
            except (ValueError, RuntimeError) as error:
                assert "disagree" in str(error), error
            else:
                raise AssertionError(f"no error from {function}")
            assert_in_step()


def messages_whose_dtypes_differ():
    for dtype, source in ((torch.bfloat16, 0), (torch.int8, 0), (torch.float64, None)):
        if dist.get_rank() == 0:
            dist.send(torch.ones(4, dtype=torch.float16), 1, tag=5)
        elif dist.get_rank() == 1:
            with refused("sent torch.float16", str(dtype)):
                dist.recv(torch.ones(4, dtype=dtype), source, tag=5)


def refusals_on_one_rank():
    for async_op in (False, True):
        for ahead in (False, True):
            earlier = dist.barrier(async_op=ahead)
            with refused("sparse"):
                x = torch.ones(1).to_sparse() if is_last() else torch.ones(1)
                dist.all_reduce(x, dist.ReduceOp.MAX, async_op=async_op).wait()
            assert not ahead or earlier.wait()
            assert_in_step()
    with refused("sparse"):
        pair = [torch.ones(1), torch.ones(1, 1).to_sparse_csr() if is_last() else torch.ones(1)]
        dist.group.WORLD.allreduce_coalesced(pair).wait()
    assert_in_step()


def a_second_try_at_a_receive():
    group = dist.new_group()
    if dist.get_rank() == 1:
        with refused("timed out"):
            dist.irecv(torch.ones(1), 0, group).wait(timedelta(seconds=0.01))
        with refused("earlier recv", "still counts"):
            dist.recv(torch.ones(1), 0, group)
    dist.destroy_process_group(group)
    group = dist.new_group()
    if dist.get_rank() == 0:
        dist.send(torch.tensor([4.0]), 1, group)
    elif dist.get_rank() == 1:
        dist.recv(x := torch.ones(1), 0, group)
        assert x.item() == 4


def a_message_to_a_destroyed_group():
    """MPI gives the destroyed group's context to the next, in which rank 0 has the sender's number."""
    rank = dist.get_rank()
    if dist.get_world_size() < 3:
        return
    old = dist.new_group([0, 2])
    if rank == 2:
        dist.destroy_process_group(old)
    new = dist.new_group([1, 2])
    dist.barrier()
    if rank == 0:
        dist.send(torch.tensor([-1]), 2, old)
    dist.barrier()
    if rank == 1:
        dist.send(torch.tensor([1]), 2, new)
    elif rank == 2:
        dist.recv(x := torch.tensor([0]), 1, new)
        assert x.item() == 1


def interrupt_once_waiting():
    main = threading.main_thread().ident
    while sys._current_frames()[main].f_code.co_name != "wait" or not calling.is_set():
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)


calling = threading.Event()


def an_interrupted_wait():
    group = dist.new_group()
    message = None if is_last() else dist.irecv(torch.ones(1), dist.get_world_size() - 1, group)
    if is_last():
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        dist.barrier(group, async_op=True)
        threading.Thread(target=interrupt_once_waiting).start()
        try:
            calling.set()
            dist.broadcast(torch.ones(1), 0, group)
        except KeyboardInterrupt:
            signal.signal(signal.SIGINT, handler)
    dist.barrier()
    with refused("interrupted"):
        if not is_last():
            dist.barrier(group)
            dist.broadcast(torch.ones(1), 0, group)
        assert_in_step(group)
    if message:
        with refused("interrupted"):
            message.wait()


def run_all():
    dtypes_that_differ()
    sizes_ops_roots_and_calls_that_differ()
    messages_whose_dtypes_differ()
    refusals_on_one_rank()
    a_second_try_at_a_receive()
    a_message_to_a_destroyed_group()
    an_interrupted_wait()
