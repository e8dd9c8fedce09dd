"""Resharding in a real job of four ranks: resharding.py FOLDER"""

import contextlib
import sys
import tracemalloc

import numpy as np
from harness import CHECKED, refused, run_checks
from layouts import assembled, assert_close, random_case, random_pieces

import dlaunch
from dlaunch import DistArray, Mesh, Partial, Replicate, Shard, distribute
from dlaunch.collectives.progress import snapshot

LINE, GRID, LOW, HIGH = Mesh([0, 1, 2, 3]), Mesh([[0, 1], [2, 3]]), Mesh([0, 1]), Mesh([3, 2])
R, S0, S1, SUM = Replicate(), Shard(0), Shard(1), Partial("sum")
X = np.arange(220.0).reshape(11, 20)


@contextlib.contextmanager
def recorded(engine):
    """The names of the calls on this class of engine."""
    calls, names = (
        [],
        ("agree", "all_reduce", "reduce", "reduce_scatter", "all_gather", "broadcast", "exchange"),
    )
    originals = {name: getattr(engine, name) for name in names}

    def spy(name):
        def call(self, send, recv, *rest):
            assert snapshot()[1] == "reshard"
            calls.append("compare" if name == "agree" else name)
            originals[name](self, send, recv, *rest)

        return call

    for name in names:
        setattr(engine, name, spy(name))
    try:
        yield calls
    finally:
        for name, original in originals.items():
            setattr(engine, name, original)


def check_random_layouts_match_numpy(comm):
    random, outcomes = np.random.default_rng(7), []
    cases = [random_case(random, comm.size) for _ in range(30 if CHECKED else 400)]
    expected = []
    for number, (shape, source, (mesh, placements)) in enumerate(cases):
        pieces = random_pieces(random, shape, *source)
        expected.append(assembled(pieces, *source))
        own = pieces[comm.rank].copy("CF"[number % 2]) if comm.rank in pieces else None
        a = DistArray.from_local(own, *source)
        b = a.reshard(placements, mesh)
        assert (a.shape, b.shape, b.mesh, b.local is None) == (shape, shape, mesh, comm.rank not in mesh)
        if own is not None:
            np.testing.assert_array_equal(own, pieces[comm.rank])
            assert b.local is None or not np.shares_memory(own, b.local)
        outcomes.append(b.local)
    everyones = comm.all_gather_object(outcomes)
    for number in range(comm.rank, len(cases), comm.size):
        assert_close(assembled([got[number] for got in everyones], *cases[number][2]), expected[number])


def check_the_first_ranks_get_the_longer_pieces(comm):
    for length, mesh, lengths in ((11, LOW, [6, 5]), (10, LINE, [3, 3, 2, 2]), (2, LINE, [1, 1, 0, 0])):
        a = distribute(np.arange(length), mesh, [S0])
        assert len(a.local) == lengths[comm.rank] if comm.rank in mesh else a.local is None
    for axis in (0, 1, -1):
        a = distribute(X, LOW, [Shard(axis)])
        assert a.placements == [Shard(axis % 2)]
        assert np.array_equal(a.full(), X) if comm.rank in LOW else a.full() is None


def check_a_partial_is_padded_with_the_identity(comm):
    for dtype, identities in {
        "float32": {"sum": 0, "prod": 1, "min": np.inf, "max": -np.inf, "avg": 1},
        "int8": {"min": 127, "max": -128},
        "uint64": {"min": 2**64 - 1, "max": 0},
        "bool": {"sum": False, "prod": True, "min": True, "max": False},
    }.items():
        for op, identity in identities.items():
            a = distribute(np.ones(2, dtype), LINE, [Partial(op)])
            assert a.local.tolist() == [identity if comm.rank else 1] * 2


def check_each_conversion_makes_the_cheapest_call(comm):
    for source, target, wanted in (
        (R, S1, []),
        (R, SUM, []),
        (S0, SUM, ["compare"]),
        (S0, R, ["compare", "all_gather"]),
        (S0, S1, ["compare", "exchange"]),
        (SUM, S1, ["compare", "reduce_scatter"]),
        (SUM, R, ["compare", "all_reduce"]),
        (SUM, Partial("max"), ["compare", "reduce_scatter"]),
    ):
        a = distribute(X, LINE, [source])
        with recorded(type(comm._host)) as calls:
            b = a.reshard([target])
        assert calls == (wanted or ["compare"] * CHECKED), (source, target, calls)
        np.testing.assert_array_equal(b.full(), X)


def check_extra_memory_stays_within_twice_the_larger_piece(comm):
    layouts = [(LINE, [p]) for p in (R, S0, S1, SUM, Partial("max"))]
    layouts += [(GRID, [S1, S1]), (GRID, [SUM, S1]), (HIGH, [S1])]
    for dtype, sources in (("float32", layouts), ("float16", layouts[3:5])):
        x = (np.arange(601 * 403) % 1000).astype(dtype).reshape(601, 403)
        for source in sources:
            a = distribute(x, *source)
            for mesh, placements in layouts:
                wanted = distribute(x, mesh, placements).local
                tracemalloc.start()
                b = a.reshard(placements, mesh)
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                larger = max(0 if piece is None else piece.nbytes for piece in (a.local, b.local))
                assert peak <= 2 * larger + 50_000, (dtype, source, placements, peak, larger)
                assert isinstance(placements[0], Partial) or np.array_equal(b.local, wanted)


def check_ranks_outside_both_meshes_need_not_call(comm):
    low, high = distribute(X, LOW, [S0]), distribute(-X, HIGH, [S1])
    np.testing.assert_array_equal(*((low.full(), X) if comm.rank in LOW else (high.full(), -X)))


def check_bad_arguments_raise_on_every_rank(comm):
    a = distribute(X, LINE, [S0])
    for words, mesh, placements in (
        ("axis 2 is out of range", LINE, [Shard(2)]),
        ("one placement for each", LINE, [R, R]),
        ("must be a list", LINE, R),
        ("a placement is", LINE, [Replicate]),
        ("must be a Mesh", [0, 1], [R]),
        ("ranks are 0 to 3", Mesh([0, 4]), [R]),
    ):
        for wrong in (True, comm.rank == 2):
            where, how = (mesh, placements) if wrong else (LINE, [S1])
            with refused(words):
                a.reshard(how, where)
            with refused(words):
                distribute(X, where, how)
        with refused(words):
            DistArray.from_local(X, mesh, placements)
    with refused("disagree", "Shard(1)", "Replicate()"):
        a.reshard([S1 if comm.rank else R])
    with refused("disagree", "(10, 20)"):
        distribute(X if comm.rank else X[1:], LINE, [R])
    with refused("average does not fit int64"):
        distribute(np.arange(3), LINE, [Partial("avg")])
    np.testing.assert_array_equal(a.full(), X)


def check_pieces_that_do_not_fit_raise_on_every_rank(comm):
    for words, odd in (
        ("rank 0 would hold (3, 2), but has (2, 2)", np.zeros((3, 2))),
        ("rank 3 would hold (2, 2), but has (2, 5)", np.zeros((2, 5))),
        ("rank 3 has int8", np.zeros((2, 2), np.int8)),
        ("number of axes", np.zeros(2)),
        ("must pass its piece", None),
        ("not list", [1, 2]),
    ):
        with refused(words):
            DistArray.from_local(odd if comm.rank == 3 else np.zeros((2, 2)), LINE, [S0])
    with refused("rank 2 is not in"):
        DistArray.from_local(X, LOW, [SUM])


def check_a_piece_can_be_updated_but_not_reshaped(comm):
    a = distribute(X, LINE, [S0])
    a.local *= 2
    with refused("must stay", "from_local"):
        a.local = X
    np.testing.assert_array_equal(a.full(), 2 * X)


if __name__ == "__main__":
    run_checks(globals(), dlaunch.init(), sys.argv[1], "resharding")
