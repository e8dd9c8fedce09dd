"""What the suite's pretend arrays leave out: the sizes at which a library changes algorithm, and bfloat16."""

import numpy as np
from suite import reduced, same, sample


def check_large_arrays_are_right_and_inputs_stay_unchanged(comm, kind):
    last = comm.size - 1
    for shape in [(3001,), (comm.size * 20_000,), (700_001,)]:
        mine, total = sample(comm.rank, shape), reduced(comm.size, shape)
        x = kind.make(mine, "float32")
        same(kind, comm.all_reduce(x), total)
        same(kind, comm.all_reduce(x, "max"), reduced(comm.size, shape, op="max"))
        same(kind, comm.reduce_scatter(x), np.array_split(total, comm.size)[comm.rank])
        same(kind, comm.all_gather(x), np.concatenate([sample(rank, shape) for rank in range(comm.size)]))
        same(kind, comm.broadcast(x, last), sample(last, shape))
        for root in (0, last):
            if (y := comm.reduce(x, root=root)) is not None:
                same(kind, y, total)
        same(kind, x, mine)
        comm.reduce(x, root=last, out=x)
        same(kind, x, total if comm.rank == last else mine)
        x = kind.make(mine, "float32")
        same(kind, comm.all_reduce(x, out=x), total)


def check_bfloat16_is_reduced_as_such(comm, kind):
    def bits(values):
        return (values.view(np.uint32) >> 16).astype(np.uint16)

    for op in ("sum", "prod"):
        x = bits(sample(comm.rank, (333,)))
        assert comm._devices.for_all().try_queue_all_reduce(
            x.ctypes.data, x.ctypes.data, 333, "bfloat16", op, 0
        )
        np.testing.assert_array_equal(x, bits(reduced(comm.size, (333,), op=op)))
