"""GradientSync in depth, on host arrays: gradient_sync.py FOLDER KIND...

suite.py has the check that runs on every back end.
"""

import contextlib
import sys
import tracemalloc
import weakref

import numpy as np
from harness import CHECKED, refused, run_checks
from kinds import KINDS
from suite import reduced, same, sample

import dlaunch
from dlaunch import GradientSync
from dlaunch.collectives.progress import snapshot

AVERAGING = ("fuse_all_reduce", "all_reduce", "all_reduce_xpu")
MODES = (*AVERAGING, "all_gather")


def own(comm, kind, *shapes, dtype="float32"):
    return [kind.make(sample(comm.rank, shape, dtype), dtype) for shape in shapes]


def averaged(comm, kind, gradients, dtype="float32"):
    for gradient in gradients:
        same(kind, gradient, reduced(comm.size, tuple(gradient.shape), dtype, "avg"), dtype)


def calls(action, *arguments):
    before = snapshot()[0]
    action(*arguments)
    return snapshot()[0] - before


def check_buckets_go_by_dtype_and_size(comm, kind):
    for options, expected in [
        ({}, 3),  # one of each dtype, and the large gradient
        ({"bucket_bytes": 80}, 6),  # two float32 a bucket, and each float64 alone
        ({"mode": "all_reduce"}, 8),
        ({"mode": "all_reduce_xpu"}, 8),
    ]:
        singles = own(comm, kind, (10,), (2, 5), (5, 2), (1, 10), (1 << 16,), (0,))
        doubles = own(comm, kind, (10,), (2, 5), (5, 2), dtype="float64")
        gradients = [singles[0], doubles[0], *singles[1:], *doubles[1:]]
        sync = GradientSync(comm, gradients, **options)
        expected *= comm.size > 1
        assert calls(sync, gradients) == expected
        assert repr(sync).endswith(f"9 gradients, collectives a step: {expected}>")
        averaged(comm, kind, singles)
        averaged(comm, kind, doubles, "float64")


def check_a_group_of_one_communicates_nothing(comm, kind):
    alone, gradients = comm.group([comm.rank]), own(comm, kind, (2, 3), (4,))
    for mode in MODES:
        assert calls(lambda mode: GradientSync(alone, gradients, mode)(gradients), mode) == 0
    rows = GradientSync(alone, gradients, "all_gather")(gradients)[1]
    same(kind, rows, [sample(comm.rank, (4,))])
    rows[0] = 9
    same(kind, gradients[1], sample(comm.rank, (4,)))


def check_a_plan_uses_the_communicator_it_was_given(comm, kind):
    group, gradients = comm.group(range(comm.size), ring_id=3), own(comm, kind, (2,), (3,))
    sync = GradientSync(group, gradients)
    averaged(comm, kind, sync(gradients))
    group.close()
    with refused("closed"):
        sync(gradients)


def check_buffers_are_allocated_once_and_gradients_are_not_kept(comm, kind):
    gradients, addresses, all_reduce = own(comm, kind, *[(10_000,)] * 20), [], comm.all_reduce
    sync = GradientSync(comm, gradients)

    def spy(x, op, out):
        addresses.append(x.ctypes.data if kind.type is np.ndarray else x.data_ptr())
        return all_reduce(x, op, out=out)

    comm.all_reduce = spy
    sync(gradients)
    tracemalloc.start()
    sync(gradients)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    del comm.all_reduce
    assert peak < 80_000  # a tenth of the bucket
    assert addresses == addresses[:1] * 2
    assert bool(addresses) == (comm.size > 1)
    first = weakref.ref(gradients[0])
    del gradients
    assert first() is None


def check_a_plan_outlives_an_interrupted_step(comm, kind):
    gradients, kept = own(comm, kind, (2,), (3,)), []
    sync = GradientSync(comm, gradients)

    def interrupted(x, op, out):
        kept.append(x)  # as a traceback does
        raise KeyboardInterrupt

    comm.all_reduce = interrupted
    with contextlib.suppress(KeyboardInterrupt):
        sync(gradients)
    del comm.all_reduce
    averaged(comm, kind, sync(gradients))


def check_iterators_empty_lists_and_repeated_arrays(comm, kind):
    for mode in AVERAGING:
        assert GradientSync(comm, [], mode)([]) == []
        first, second = own(comm, kind, (3,), (2, 2))
        sync = GradientSync(comm, iter([first, second, first]), mode)
        assert sync(gradient for gradient in (first, second, first))[2] is first
        np.testing.assert_allclose(kind.values(first), reduced(comm.size, (3,), op="avg"), atol=1e-6)
        averaged(comm, kind, [second])


def check_array_types_may_be_mixed(comm, kind):
    host = KINDS["numpy"]()
    ours, others = own(comm, kind, (2,), (3,)), own(comm, host, (4,), (5,))
    GradientSync(comm, ours + others)(ours + others)
    averaged(comm, kind, ours)
    averaged(comm, host, others)


def check_unusual_memory_is_averaged_in_place(comm, kind):
    for mode in AVERAGING:
        bases = own(comm, kind, (4, 6), (6, 4))
        gradients = [bases[0][:, ::2], kind.swap(bases[1])]
        GradientSync(comm, gradients, mode)(gradients)
        expected = sample(comm.rank, (4, 6))
        expected[:, ::2] = reduced(comm.size, (4, 6), op="avg")[:, ::2]
        same(kind, bases[0], expected)
        averaged(comm, kind, bases[1:])

        gradients = [x.conj() for x in own(comm, kind, (2,), (3,), dtype="complex64")]  # lazy, in torch
        GradientSync(comm, gradients, mode)(gradients)
        averaged(comm, kind, [x.conj() for x in gradients], "complex64")
        if kind.type is np.ndarray:
            swapped = [x.astype(">f4") for x in own(comm, kind, (2,), (3,))]
            GradientSync(comm, swapped, mode)(swapped)
            averaged(comm, kind, [x.astype("float32") for x in swapped])


def check_tensors_under_autograd(comm, kind):
    for mode in AVERAGING if kind.type is not np.ndarray else ():
        leaves = own(comm, kind, (2,), (3,))
        for leaf in leaves:
            leaf.requires_grad = True
        sync = GradientSync(comm, leaves, mode)
        sum((leaf * leaf).sum() / 2 for leaf in leaves).backward()
        sync(leaf.grad for leaf in leaves)
        averaged(comm, kind, [leaf.grad for leaf in leaves])
        averaged(comm, kind, sync(leaves))
        assert all(leaf.requires_grad and leaf.is_leaf for leaf in leaves)
        if comm.size > 1:
            hidden = [leaf * 2 for leaf in leaves]
            loss = (hidden[0] * hidden[0]).sum()
            sync(hidden)
            with np.testing.assert_raises_regex(RuntimeError, "inplace"):
                loss.backward()
        if hasattr(kind, "torch"):
            with kind.torch.inference_mode():
                gradients = own(comm, kind, (2,), (3,))
                sync = GradientSync(comm, gradients, mode)
            averaged(comm, kind, sync(gradients))


def check_bad_arguments_are_refused(comm, kind):
    (x,) = own(comm, kind, (2, 2))
    with refused(*MODES, "'fused'"):
        GradientSync(comm, [x], "fused")
    with refused("dlaunch.init()", "list"):
        GradientSync([x], comm)
    for size in (0, 1.5):
        with refused("bucket_bytes"):
            GradientSync(comm, [x], bucket_bytes=size)
    for grads, words in [
        (x, "one array"),
        ({"w": x}, "values()"),
        (set(), "order"),
        (None, "NoneType"),
        ([x, None], "gradient 1 is None"),
        ([x, 1.0], "gradient 1: expected"),
        ([kind.make([1], "int32")], "gradient 0 is int32"),
        ([np.broadcast_to(1.0, 3)], "read-only"),
        ([np.float32(1)], "scalar"),
    ]:
        with refused(words):
            GradientSync(comm, grads)


def check_gradients_that_left_the_plan_are_refused_before_any_is_changed(comm, kind):
    x, y = own(comm, kind, (3,), (2, 3))
    cases = [
        ([x], "2 gradients, not 1"),
        (iter([]), "only once"),
        ([x, None], "gradient 1 is None"),
        ([x, kind.swap(y)], "shape (3, 2)"),
        ([x, kind.make(np.ones((2, 3)), "int32")], "int32"),
    ]
    if kind.type is np.ndarray:
        frozen = y.copy()
        frozen.flags.writeable = False
        cases += [([x, frozen], "read-only"), ([x, np.ma.array(y)], "mask")]
    else:
        cases += [([x, kind.values(y)], "is numpy")]
    if hasattr(kind, "torch"):
        cases += [([x, x.expand(2, 3)], "broadcast"), ([x, y.to_sparse()], "dense")]
        cases += [([x, y.to("meta")], "on meta")]
    for mode in AVERAGING:
        sync = GradientSync(comm, [x, y], mode)
        for grads, words in cases:
            with refused(words):
                sync(grads)
    same(kind, x, sample(comm.rank, (3,)))
    averaged(comm, kind, sync([x, y]))


def check_ranks_that_plan_differently_all_raise(comm, kind):
    x, y = own(comm, kind, (2, 3), (3, 2))
    last = comm.size - 1
    for odd, words in [
        ({"grads": [y, x]}, "gradient 0 as"),
        ({"grads": [x]}, "has 1 gradient;"),
        ({"grads": [x, *own(comm, kind, (3, 2), dtype="float64")]}, "float64"),
        ({"grads": [x, None]}, "is None"),
        ({"mode": "all_reduce"}, "mode='all_reduce'"),
        ({"mode": "nothing"}, "must be one of"),
        ({"bucket_bytes": 8}, "bucket_bytes=8"),
    ] * (comm.size > 1):
        with refused(f"rank {last}", words):
            GradientSync(comm, **{"grads": [x, y], **(odd if comm.rank == last else {})})
    sync = GradientSync(comm, [x, y])
    told = ["disagree", f"rank {last}"] if CHECKED or comm.rank != last else []
    with refused(*told, "gradient 1 is None"):
        sync([x, None if comm.rank == last else y])
    averaged(comm, kind, sync([x, y]))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        run_checks(globals(), dlaunch.init(), sys.argv[1], name, KINDS[name]())
