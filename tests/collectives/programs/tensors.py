"""Checks for torch's and Paddle's tensors alone."""

import numpy as np
from harness import CHECKED, refused
from suite import UFUNCS, ops_for, same, sample

from dlaunch.collectives.arrays.on_device import copy_on_device, folded
from dlaunch.collectives.arrays.staging import Operand


def trainable(kind, values):
    x = kind.make(values, "float32")
    x.requires_grad = True
    return x


def check_a_parameter_can_be_read_and_overwritten(comm, kind):
    x = trainable(kind, [comm.rank, 1])
    y = comm.all_reduce(x * 2, "max")
    same(kind, y, [2 * comm.size - 2, 2])
    assert not y.requires_grad
    assert comm.broadcast(x, comm.size - 1, out=x) is x
    same(kind, x, [comm.size - 1, 1])
    assert x.requires_grad
    (x * x).sum().backward()
    same(kind, x.grad, [2 * comm.size - 2, 2])


def check_autograd_notices_that_a_saved_tensor_was_overwritten(comm, kind):
    hidden = trainable(kind, [1, 2]) * 2
    loss = (hidden * hidden).sum()
    comm.all_reduce(hidden, out=hidden)
    with np.testing.assert_raises_regex(RuntimeError, "inplace"):
        loss.backward()


def check_a_strided_input_stays_a_view_of_its_base(comm, kind):
    base = kind.make(np.zeros((2, 3)), "float32")
    view = kind.swap(base)
    comm.all_reduce(view)
    assert not view.is_contiguous()
    assert view.data_ptr() == base.data_ptr()


def check_ranks_may_differ_in_array_type(comm, kind):
    x = np.ones(3, np.float32) if comm.rank == 0 else kind.make(np.ones(3), "float32")
    for y in (comm.all_reduce(x, "max"), comm.broadcast(x), comm.broadcast(x, comm.size - 1)):
        assert type(y) is type(x)
        assert y.tolist() == [1, 1, 1]


def check_lazy_conjugates_are_resolved(comm, kind):
    x = kind.make([1 + 2j], "complex64").conj()
    same(kind, comm.all_reduce(x), [comm.size * (1 - 2j)], "complex64")


def check_a_rank_that_cannot_hold_the_roots_dtype_leaves_the_others_in_step(comm, kind):
    x = kind.make(np.ones(50_000), "bfloat16")
    for call in (comm.broadcast, comm.scatter):
        if comm.rank == 1:
            with refused("NumPy has no bfloat16"):
                call(np.empty(0))
        else:
            assert kind.values(call(x)).all()
    assert comm.broadcast_object(comm.rank) == 0


def check_tensors_without_plain_host_memory_are_refused(comm, kind):
    x = kind.make(np.eye(2), "float32")
    with refused("dense"):
        comm.all_reduce(x.to_sparse_csr() if hasattr(kind, "paddle") else x.to_sparse())
    if hasattr(kind, "torch"):
        with refused("on meta", "disagree" if CHECKED else "host memory"):
            comm.all_gather(x.to("meta") if comm.rank == 0 else x)
        with refused("broadcast view"):
            comm.all_reduce(x, out=x[0].expand(2, 2))


def check_the_arithmetic_that_a_device_engine_borrows_matches_numpy(comm, kind):
    for dtype in kind.dtypes:
        rows = np.stack([sample(rank, (5,), dtype) for rank in range(3)])
        if "float" in dtype:
            rows[range(3), range(3)] = np.nan
        for op in ops_for(dtype) if dtype != "bool" else []:
            result = folded(Operand(kind.make(rows, dtype)).buffer, 3, op)
            total = UFUNCS[op].reduce(rows, dtype=rows.dtype)
            if op == "avg":
                expected = kind.values(kind.make(total / 3, dtype))
                np.testing.assert_allclose(kind.values(result.owner), expected, rtol=1e-6)
            else:
                same(kind, result.owner, total, dtype)
    source, target = kind.make([[1, 2], [3, 4]], "float32"), kind.make(np.zeros((2, 2)), "float32")
    copy_on_device(Operand(source).buffer.split([1, 3])[1], Operand(target).buffer.split([3])[0])
    same(kind, target, [[2, 3], [4, 0]])


def check_mpi_style_calls_take_tensors(comm, kind):
    import dlaunch

    out = kind.make(np.zeros((comm.size, 2)), "float32")
    dlaunch.MPICommunicator(comm).Allgather(kind.make([comm.rank] * 2, "float32"), out)
    same(kind, out, [[rank] * 2 for rank in range(comm.size)])
