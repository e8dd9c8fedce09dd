"""Each form of call that mpi4py takes leaves the same bytes through the wrapper: beside_mpi4py.py [torch]"""
# ruff: noqa: B023 (each function is called before its loop goes on)

import array
import sys
from itertools import product

import numpy as np
from harness import refused
from mpi4py import MPI

import dlaunch
from dlaunch.collectives.mpi_style.wrapping import operations_on

world = MPI.COMM_WORLD
rank, n = world.rank, world.size
PAIR = np.dtype([("value", "f8"), ("index", "i4")], align=True)
EVERY_OTHER = MPI.INT64_T.Create_vector(2, 1, 2).Create_resized(0, 32).Commit()


def values(*shape, dtype="i8", order="C"):
    drawn = np.random.default_rng([rank, *shape]).integers(0, 4, shape)
    return np.array(drawn, dtype, order=order)


def pairs(count):
    return np.rec.fromarrays([values(count), [rank] * count], PAIR).view(np.ndarray)


def append_digit(earlier, later, _):
    later = np.frombuffer(later, "i8")
    later[:] = np.frombuffer(earlier, "i8") * 10 ** np.char.str_len(later.astype(str)) + later


IN_ORDER = MPI.Op.Create(append_digit, commute=False)


def forms():
    """The method, and a function that makes its arguments: by position in a list, or by name."""
    for first, second in product("CF", repeat=2):
        for name, src, dest in (("Allreduce", 1, 1), ("Allgather", 1, n), ("Reduce_scatter", n, 1)):
            yield name, lambda: [values(2 * src, 3, 2, order=first), values(3, 4 * dest, order=second)]
    for in_place, order in product((MPI.IN_PLACE, None), "CF"):
        yield "Allreduce", lambda: [in_place, values(2, 3, order=order), MPI.MAX]
        yield "Allgather", lambda: [in_place, values(2, 3 * n, order=order)]
    for name in ["SUM", "PROD", "MIN", "MAX", "LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR"]:
        op = getattr(MPI, name)
        for dtype in ["i1", "u2", "i4", "i8", *{"L": ["?"], "B": []}.get(name[0], ["f4", "g"])]:
            yield "Allreduce", lambda: [values(5, dtype=dtype), np.zeros(5, dtype), op]
        yield "Allreduce", lambda: [MPI.IN_PLACE, values(2, 3).T, op]
        yield "Reduce_scatter", lambda: [values(2 * n), values(2), None, op]
    for op in (MPI.MINLOC, MPI.MAXLOC):
        yield "Allreduce", lambda: [[pairs(3), MPI.DOUBLE_INT], [np.zeros(3, PAIR), MPI.DOUBLE_INT], op]
        yield "Allreduce", lambda: [MPI.IN_PLACE, (values(3, 2, dtype="i4"), MPI.TWOINT), op]
    yield "Allreduce", lambda: [values(4) + 1, values(4), IN_ORDER]
    counts = [(peer + 2) % 3 for peer in range(n)]
    for op in (MPI.SUM, MPI.BXOR, IN_ORDER):
        yield "Reduce_scatter", lambda: [values(sum(counts)) + 1, values(counts[rank]), counts, op]
        yield "Reduce_scatter", lambda: [values(sum(counts)) + 1, values(counts[rank]), None, op]
    for tail in (
        [MPI.INT64_T],
        [MPI.INT32_T],
        ["q"],
        [2],
        [None],
        [2, MPI.INT64_T],
        [(2, 1), MPI.INT64_T],
        [(None, 2), None],
        [2, 1, MPI.INT64_T],
    ):
        yield "Allreduce", lambda: [[values(4), *tail], (values(4) + 1, *tail)]
    yield "Allreduce", lambda: [values(4) if rank else [values(4), MPI.LONG], values(4)]
    yield "Allgather", lambda: [[values(5), 2], [values(2 * n + 3), (2, 1), MPI.INT64_T]]
    yield "Allgather", lambda: [[values(2), MPI.BYTE], [values(2 * n, dtype="f8"), MPI.BYTE]]
    yield "Allgather", lambda: [[values(4), 1, EVERY_OTHER], values(2 * n)]
    yield "Allgather", lambda: [values(2), [values(4 * n), EVERY_OTHER]]
    yield "Allgather", lambda: [MPI.IN_PLACE, [values(4 * n), 1, EVERY_OTHER]]
    yield "Allgather", lambda: [[pairs(2), MPI.BYTE], [np.zeros(2 * n, PAIR), MPI.BYTE]]
    yield "Allgather", lambda: [b"ab%d" % rank, bytearray(3 * n)]
    yield "Allreduce", lambda: [array.array("d", values(3)), memoryview(array.array("d", [0] * 3))]
    yield "Allreduce", lambda: [values(), values()]
    yield "Allreduce", lambda: [values(0), values(0), MPI.LOR]
    yield "Allreduce", lambda: {"sendbuf": values(3), "recvbuf": values(3), "op": MPI.MIN}
    yield "Allgather", lambda: {"sendbuf": values(3), "recvbuf": values(3 * n)}
    yield "Reduce_scatter", lambda: {"sendbuf": values(n), "recvbuf": values(1), "recvcounts": [1] * n}
    if "torch" in sys.argv:
        import torch

        def turned(*shape):
            return torch.from_numpy(values(*shape)).permute(2, 1, 0)

        yield "Allgather", lambda: [turned(2, 3, 2), turned(2 * n, 2, 3)]
        yield "Allreduce", lambda: [turned(2, 3, 2), turned(2, 2, 3), MPI.BOR]


def outcome(comm, name, arguments):
    if isinstance(arguments, dict):
        getattr(comm, name)(**arguments)
    else:
        getattr(comm, name)(*arguments)
    buffers = list(arguments.values() if isinstance(arguments, dict) else arguments)[:2]
    arrays = [buffer[0] if isinstance(buffer, list | tuple) else buffer for buffer in buffers]
    return [np.asarray(data).tolist() for data in arrays if data is not MPI.IN_PLACE]


def compare_with_mpi4py(wrapped):
    for name, make in forms():
        assert outcome(wrapped, name, make()) == outcome(world, name, make()), (name, make())
    whole = values(2 * n)
    wrapped.Reduce_scatter(MPI.IN_PLACE, whole, [2] * n)
    assert (whole[:2] == world.allreduce(values(2 * n))[2 * rank :][:2]).all()
    for arguments in ((), (rank % 2,), (rank % 2, -rank)):
        ours, theirs = wrapped.Split(*arguments), world.Split(*arguments)
        assert (ours.Get_rank(), ours.Get_size()) == (theirs.rank, theirs.size)
        assert outcome(ours, "Allreduce", [values(2), values(2)]) == outcome(
            theirs, "Allreduce", [values(2), values(2)]
        )


def refuse_on_all_or_one(wrapped):
    x, reals = values(2), values(2, dtype="f8")
    for words, (name, *arguments) in {
        "MPI refuses": ("Allreduce", reals, reals.copy(), MPI.BXOR),
        "no room for 3": ("Allreduce", [x, 3], [x.copy(), 3]),
        "no whole number": ("Allreduce", [b"abc", MPI.INT], x),
        "not float": ("Allreduce", [1.0, 2.0], x),
        "read-only": ("Allgather", b"a", b"a" * n),
        "each of the": ("Reduce_scatter", x, x, [1] * (n + 1)),
        "must be an integer": ("Split", "red"),
    }.items():
        with refused(words):
            getattr(wrapped, name)(*arguments)
        if n > 1 and name == "Allreduce":
            with refused(words):
                wrapped.Allreduce(*(arguments if rank else [x, x.copy(), MPI.BXOR]))
        wrapped.Allreduce(src_array=np.ones(2, int), dest_array=x)
        assert x.tolist() == [n, n]


for inner in (world, dlaunch.init()):
    compare_with_mpi4py(dlaunch.MPICommunicator(inner))
    refuse_on_all_or_one(dlaunch.MPICommunicator(inner))
dlaunch.MPICommunicator(own := world.Dup()).Barrier()
operations = operations_on(own, "barrier")
own.Free()
with refused("freed"):  # our duplicate goes with the script's communicator
    operations.barrier()
print("the same")
