"""Every collective against serial NumPy, for any number of ranks: suite.py FOLDER KIND..."""

import sys

import numpy as np
from harness import CHECKED, refused, run_checks
from kinds import KINDS, dtype_name, oracle_dtype

import dlaunch
from dlaunch import DistArray, Mesh, Partial, Replicate, Shard, distribute

UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum, "avg": np.add}


def sample(rank, shape, dtype="float32"):
    """Values whose sums and products are exact in float32, and that reach an integer's top bit."""
    random = np.random.default_rng([rank, *shape])
    if "int" in dtype:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    if dtype == "bool":
        return np.asarray(random.random(shape) < 0.6)
    values = random.choice([-2, -1, 0.5, 1, 2], shape)
    if "complex" in dtype:
        values = values + 1j * random.choice([-1, 1], shape)
    return np.asarray(values, oracle_dtype(dtype))


def reduced(size, shape, dtype="float32", op="sum"):
    parts = np.stack([sample(rank, shape, dtype) for rank in range(size)])
    total = UFUNCS[op].reduce(parts, dtype=parts.dtype)
    return total / size if op == "avg" else total


def same(kind, array, expected, dtype="float32", op=None):
    assert isinstance(array, kind.type), type(array)
    assert (dtype_name(array), tuple(array.shape)) == (dtype, np.shape(expected)), (array, expected)
    got, wanted = kind.values(array), kind.values(kind.make(expected, dtype))
    if op == "avg" and kind.on_device:  # a vendor's library may divide first
        np.testing.assert_allclose(
            got, wanted, atol=0.04 if dtype.endswith("float16") else 1e-6, err_msg=dtype
        )
    else:
        np.testing.assert_array_equal(got, wanted, err_msg=dtype)


def ops_for(dtype):
    ordered = [] if "complex" in dtype else ["min", "max"]
    return ["sum", "prod", *ordered, *(["avg"] if "float" in dtype or "complex" in dtype else [])]


def check_reductions_match_numpy_for_every_dtype_and_op(comm, kind):
    root, shape = comm.size - 1, (11, 3)
    for dtype in kind.dtypes:
        values = sample(comm.rank, shape, dtype)
        x = kind.make(values, dtype)
        for op in ops_for(dtype):
            expected = reduced(comm.size, shape, dtype, op)
            same(kind, comm.all_reduce(x, op), expected, dtype, op)
            same(kind, comm.reduce_scatter(x, op), np.array_split(expected, comm.size)[comm.rank], dtype, op)
            y = comm.reduce(x, op, root)
            if comm.rank == root:
                same(kind, y, expected, dtype, op)
            else:
                assert y is None
        same(kind, x, values, dtype)


def check_every_dtype_moves_unchanged_along_an_inner_axis(comm, kind):
    for dtype in kind.dtypes:
        parts = [sample(rank, (3, 2 + rank), dtype) for rank in range(comm.size)]
        whole = comm.all_gather(kind.make(parts[comm.rank], dtype), axis=1)
        same(kind, whole, np.concatenate(parts, 1), dtype)
        piece = np.array_split(np.concatenate(parts, 1), comm.size, 1)[comm.rank]
        same(kind, comm.scatter(whole, axis=1), piece, dtype)
        out = kind.swap(kind.make(np.zeros((2, 3)), dtype))
        comm.broadcast(kind.make(parts[comm.rank], dtype), out=out)
        same(kind, out, parts[0], dtype)


def check_scalars_and_empty_arrays_are_arrays_too(comm, kind):
    for shape in [(), (0,), (3, 0), (0, 3), (1,)]:
        x = kind.make(sample(comm.rank, shape), "float32")
        same(kind, comm.all_reduce(x), reduced(comm.size, shape))
        average = comm.all_reduce(x, "avg", async_op=True).wait()
        same(kind, average, reduced(comm.size, shape, op="avg"), op="avg")
        same(kind, comm.broadcast(x), sample(0, shape))
        same(
            kind,
            comm.all_gather(x),
            np.concatenate([np.atleast_1d(sample(r, shape)) for r in range(comm.size)]),
        )
        same(kind, comm.all_reduce(x, "max", out=x), reduced(comm.size, shape, op="max"))


def check_gathered_lengths_may_differ_or_be_zero(comm, kind):
    root = comm.size // 2
    for axis in (0, 1, -1):
        for lengths in ([2] * comm.size, [(2 * rank) % 3 for rank in range(comm.size)], [0] * comm.size):
            shapes = [np.insert([2, 3], axis % 3, length).tolist() for length in lengths]
            parts = [sample(rank, shape) for rank, shape in enumerate(shapes)]
            x = kind.make(parts[comm.rank], "float32")
            same(kind, comm.all_gather(x, axis=axis), np.concatenate(parts, axis))
            y = comm.gather(x, axis=axis, root=root)
            if comm.rank == root:
                same(kind, y, np.concatenate(parts, axis))
            else:
                assert y is None


def check_uneven_lengths_divide_as_array_split_does(comm, kind):
    root = comm.size - 1
    for shape in [(11, 20, 2), (2, 1, comm.size), (0, 4, 2)]:
        x = kind.make(sample(comm.rank, shape), "float32")
        for axis in (0, 1, -1):
            expected = np.array_split(reduced(comm.size, shape), comm.size, axis)[comm.rank]
            same(kind, comm.reduce_scatter(x, axis=axis), expected)
            y = comm.scatter(x if comm.rank == root else None, axis=axis, root=root)
            same(kind, y, np.array_split(sample(root, shape), comm.size, axis)[comm.rank])


def check_broadcast_needs_nothing_off_the_root(comm, kind):
    for root in {0, comm.size - 1}:
        x = kind.make(sample(root, (5, 2)), "float32") if comm.rank == root else None
        y = comm.broadcast(x, root)
        same(kind, y, sample(root, (5, 2)))
        assert y is not x


def check_all_to_all_takes_any_shapes(comm, kind):
    def block(source, target):
        return sample(source * comm.size + target, ((source + 2 * target) % 4, 700 * (1 + source)))

    ys = comm.all_to_all([kind.make(block(comm.rank, peer), "float32") for peer in range(comm.size)])
    assert len(ys) == comm.size
    for peer, y in enumerate(ys):
        same(kind, y, block(peer, comm.rank))


def check_messages_keep_their_order_and_survive_an_unfit_out(comm, kind):
    shapes, last = [(), (0, 2), (300, 100), (4, 3)], comm.size - 1
    if comm.rank == 0 != last:
        for shape in shapes:
            comm.send(kind.make(sample(0, shape), "float32"), last)
    elif comm.rank == last != 0:
        for shape in shapes[:-1]:
            same(kind, comm.recv(0), sample(0, shape))
        with refused("out must be", "(4, 3)"):
            comm.recv(0, out=kind.make(np.zeros(12), "float32"))
        out = kind.swap(kind.make(np.zeros((3, 4)), "float32"))
        assert comm.recv(0, out=out) is out
        same(kind, out, sample(0, (4, 3)))


def check_ranks_may_differ_in_layout(comm, kind):
    def mine():
        values = sample(comm.rank, (4, 6))
        return kind.make(values, "float32") if comm.rank % 2 else kind.swap(kind.make(values.T, "float32"))

    x = mine()
    same(kind, comm.all_reduce(x), reduced(comm.size, (4, 6)))
    same(kind, comm.all_reduce(x[1:, ::2]), reduced(comm.size, (4, 6))[1:, ::2])
    same(kind, comm.all_reduce(x[2:]), reduced(comm.size, (4, 6))[2:])
    same(kind, x, sample(comm.rank, (4, 6)))
    assert comm.all_reduce(x, out=x) is x
    same(kind, x, reduced(comm.size, (4, 6)))
    x = mine()
    assert comm.broadcast(x, out=x) is x
    same(kind, x, sample(0, (4, 6)))


def check_out_may_be_a_view_or_overlap_the_input(comm, kind):
    total, mine = reduced(comm.size, (4000,)), sample(comm.rank, (4000,))
    x = kind.make(mine, "float32")
    comm.all_reduce(x[:-1], out=x[1:])
    same(kind, x, np.concatenate([mine[:1], total[:-1]]))
    x = kind.make(mine, "float32")
    comm.all_reduce(x[::2], out=x[1::2])
    same(kind, x, np.stack([mine[::2], total[::2]], 1).ravel())
    x = kind.make(mine, "float32")
    comm.reduce(x, root=comm.size - 1, out=x)
    same(kind, x, total if comm.rank == comm.size - 1 else mine)
    x = kind.make(np.full(2 * comm.size, comm.rank), "float32")
    comm.all_gather(x[:2], out=x)
    same(kind, x, np.arange(comm.size).repeat(2))
    comm.reduce_scatter(x, out=x[:2])
    same(kind, x[:2], [comm.rank * comm.size] * 2)


def check_half_precision_is_rounded_once_and_does_not_overflow_on_the_way(comm, kind):
    for dtype in [dtype for dtype in kind.dtypes if dtype.endswith("float16")]:
        big = {"float16": 2048, "bfloat16": 256}[dtype]  # where adding 1 no longer counts
        ones = (comm.size - 1) // 2 * 2
        x = kind.make([big if comm.rank == 0 else comm.rank <= ones], dtype)
        average = comm.all_reduce(kind.make([49152], dtype), "avg")
        if kind.on_device:  # a vendor's library rounds at every step
            np.testing.assert_allclose(kind.values(average), [49152], rtol=0.02)
        else:
            same(kind, comm.all_reduce(x), [big + ones], dtype)
            same(kind, average, [49152], dtype)
    same(
        kind, comm.all_reduce(kind.make([49152], "float16")), [np.inf if comm.size > 1 else 49152], "float16"
    )


def check_a_nan_on_any_rank_reaches_the_result(comm, kind):
    rows = np.where(np.eye(comm.size, comm.size + 3), np.nan, -1.5)
    rows[-1, -2:] = np.inf, -np.inf
    for dtype in [dtype for dtype in kind.dtypes if "float" in dtype]:
        for op in ("min", "max", "sum"):
            same(kind, comm.all_reduce(kind.make(rows[comm.rank], dtype), op), UFUNCS[op].reduce(rows), dtype)


def check_async_results_may_be_awaited_in_any_order(comm, kind):
    cases = [("float32", "sum"), ("float16", "avg"), ("float64", "max")]
    handles = [
        comm.all_reduce(kind.make(sample(comm.rank, (5000,), d), d), op, async_op=True) for d, op in cases
    ]
    x = kind.make(sample(comm.rank, (7,)), "float32")
    in_place = comm.all_reduce(x, out=x, async_op=True)
    comm.barrier()
    for handle, (dtype, op) in reversed(list(zip(handles, cases, strict=True))):
        same(kind, handle.wait(), reduced(comm.size, (5000,), dtype, op), dtype, op)
        assert handle.wait() is handle.wait()
    assert in_place.wait() is x
    same(kind, x, reduced(comm.size, (7,)))


def check_misuse_is_refused_and_leaves_the_communicator_working(comm, kind):
    x = kind.make([1, 2], "float32")
    for words, call in {
        "op must be one of": lambda: comm.all_reduce(x, "mean"),
        "average": lambda: comm.all_reduce(kind.make([1], "int32"), "avg"),
        "complex": lambda: comm.reduce(kind.make([1], "complex64"), "max"),
        "have no min": lambda: comm.all_reduce(kind.make([1], "complex64"), "min"),
        "not list": lambda: comm.all_reduce([1.0]),
        "shape (2,)": lambda: comm.all_reduce(x, out=kind.make([1, 2, 3], "float32")),
        "is float64": lambda: comm.all_reduce(x, out=kind.make([1, 2], "float64")),
        "root must be a rank": lambda: comm.broadcast(x, comm.size),
        "root must be an integer": lambda: comm.gather(x, root=0.5),
        "axis 1 is out of range": lambda: comm.reduce_scatter(x, axis=1),
        "itself": lambda: comm.send(x, comm.rank),
        "src must be a rank": lambda: comm.recv(-1),
    }.items():
        with refused(words):
            call()
    same(kind, comm.all_reduce(x), [comm.size, 2 * comm.size])


def check_one_ranks_bad_array_raises_on_all(comm, kind):
    x, odd = kind.make(np.zeros((2, 2)), "float32"), comm.rank == 0
    with refused("axis 5"):
        comm.all_gather(x, axis=5 if odd else 0)
    with refused("NoneType"):
        comm.scatter(None)
    with refused("one for each rank"):
        comm.all_to_all([x] * (comm.size + odd))
    if comm.size > 1:
        for other in (kind.make(np.zeros((2, 3)), "float32"), kind.make(np.zeros((2, 2)), "int32")):
            with refused(*(["disagree"] if CHECKED else ["cannot concatenate", "rank 1"]), "rank 0"):
                comm.gather(other if odd else x)


def check_gradient_plans_are_replayed_on_new_arrays_in_every_mode(comm, kind):
    dtypes = [dtype for dtype in kind.dtypes if "avg" in ops_for(dtype)]
    forms = [(shape, dtype) for shape in [(3, 2), (), (0, 2), (5,)] for dtype in dtypes]

    def gradients():
        arrays = [kind.make(sample(comm.rank, *form), form[1]) for form in forms]
        strided = kind.swap(kind.make(sample(comm.rank, (2, 3)).T, "float32"))
        return [*arrays, strided, kind.make([49152], "float16"), np.full(2, comm.rank, np.float32)]

    for mode in ("fuse_all_reduce", "all_reduce", "all_reduce_xpu", "all_gather"):
        sync = dlaunch.GradientSync(comm, gradients(), mode)
        for _ in range(1 + (mode == "fuse_all_reduce")):
            results = sync(given := gradients())
            for x, y, (shape, dtype) in zip(given, results, [*forms, ((2, 3), "float32")], strict=False):
                if mode == "all_gather":
                    same(kind, y, np.stack([sample(rank, shape, dtype) for rank in range(comm.size)]), dtype)
                    same(kind, x, sample(comm.rank, shape, dtype), dtype)
                else:
                    same(kind, x, reduced(comm.size, shape, dtype, "avg"), dtype, "avg")
            np.testing.assert_allclose(kind.values(results[-2]), 49152, rtol=0.02)  # the sum would overflow
            assert results[-1].mean() == (comm.size - 1) / 2


def check_groups_and_splits_reduce_among_their_members(comm, kind):
    x = kind.make([comm.rank], "int64")
    part = comm.split(comm.rank % 2, key=-comm.rank)
    same(kind, part.all_gather(x), [r for r in range(comm.size) if r % 2 == comm.rank % 2][::-1], "int64")
    for pair in [[(first + 1) % comm.size, first] for first in range(comm.size) if comm.size > 1]:
        if comm.rank in pair:
            same(kind, comm.group(pair).all_gather(x), pair, "int64")


def check_resharding_among_groups_keeps_values_and_array_type(comm, kind):
    everyone, last = Mesh(range(comm.size)), Mesh([comm.size - 1])
    backwards = Mesh(everyone.ranks[::-1])
    for dtype in kind.dtypes:
        values = sample(0, (5, 2, 4), dtype)
        a = distribute(kind.make(values, dtype), everyone, [Shard(2)])
        for op in ops_for(dtype) if dtype == "float32" else ops_for(dtype)[2:4]:
            same(kind, a.reshard([Partial(op)]).full(), values, dtype, op)
    for dtype in ("float32", kind.dtypes[-1]):
        values = sample(0, (5, 2, 4), dtype)
        a = distribute(kind.make(values, dtype), everyone, [Shard(0)])
        for mesh, axis in ((everyone, 2), (backwards, 1), (everyone, 0)):
            a = a.reshard([Shard(axis)], mesh)
            same(kind, a.local, np.array_split(values, comm.size, axis)[mesh.ranks.index(comm.rank)], dtype)
        same(kind, a.full(), values, dtype)
        same(kind, a.reshard([Replicate()], last).reshard([Replicate()], everyone).local, values, dtype)
        own = kind.swap(kind.make(sample(comm.rank, (5, 2), dtype), dtype))
        rows = DistArray.from_local(own, everyone, [Partial()]).reshard([Shard(1)])
        same(
            kind,
            rows.local,
            np.array_split(reduced(comm.size, (5, 2), dtype).T, comm.size, 1)[comm.rank],
            dtype,
        )
    scalar = DistArray.from_local(kind.make(3, "int64") if comm.rank in last else None, last, [Replicate()])
    same(kind, scalar.reshard([Partial("max")], everyone).full(), 3, "int64")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        run_checks(globals(), dlaunch.init(), sys.argv[1], name, KINDS[name]())
