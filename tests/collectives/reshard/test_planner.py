"""The planner alone: its steps, played out in serial NumPy."""

import importlib

import numpy as np
import pytest

from dlaunch import DlaunchError, Mesh, Partial, Replicate, Shard
from dlaunch.collectives.reshard.boxes import index_in, shape_of, volume
from dlaunch.collectives.reshard.layout import checked_layout
from dlaunch.collectives.reshard.planner import Reduce, plan
from support.jobs import ROOT

LINE, GRID = Mesh([0, 1, 2, 3]), Mesh([[0, 1], [2, 3]])
R, S0, S1, SUM = Replicate(), Shard(0), Shard(1), Partial("sum")
IDENTITIES = {"sum": 0.0, "prod": 1.0, "min": np.inf, "max": -np.inf}


@pytest.fixture
def layouts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/collectives/programs")
    return importlib.import_module("layouts")


def planned(shape, source, target):
    return plan(checked_layout(shape, *source), checked_layout(shape, *target))


def played(step, pieces, ufuncs):
    fills = getattr(step, "fills", {})
    after = {
        rank: np.full(shape_of(box), IDENTITIES.get(fills.get(rank), np.nan))
        for rank, box in step.after.items()
    }
    if isinstance(step, Reduce):
        for group in step.groups:
            total = np.asarray(ufuncs[step.op].reduce(np.stack([pieces[rank] for rank in group])))
            for rank in group:
                if volume(box := step.after.get(rank)):
                    part = total[index_in(step.before[rank], box)]
                    after[rank][...] = part / len(group) if step.op == "avg" else part
    else:
        for sender, receiver, box in step.transfers:
            part = pieces[sender][index_in(step.before[sender], box)]
            after[receiver][index_in(step.after[receiver], box)] = part
    return after


def test_any_plan_keeps_the_array_and_makes_no_piece_larger_than_its_ends(layouts):
    random = np.random.default_rng(11)
    for _ in range(2000):
        shape, source, target = layouts.random_case(random, int(random.choice([4, 8, 12])))
        pieces = layouts.random_pieces(random, shape, *source)
        expected, steps = layouts.assembled(pieces, *source), planned(shape, source, target).steps
        for step in steps:
            pieces = played(step, pieces, layouts.UFUNCS)
            for rank, piece in pieces.items():
                assert piece.size <= max(volume(steps[0].before.get(rank)), volume(steps[-1].after.get(rank)))
        assert set(pieces) == set(target[0].ranks)
        assert not any(np.isnan(piece).any() for piece in pieces.values())
        layouts.assert_close(layouts.assembled(pieces, *target), expected)


@pytest.mark.parametrize(
    ("source", "target", "kinds"),
    [
        ((LINE, [R]), (LINE, [S0]), "local"),
        ((LINE, [S1]), (LINE, [SUM]), "local"),
        ((LINE, [S1]), (LINE, [R]), "all_gather"),
        ((LINE, [S0]), (LINE, [S1]), "all_to_all"),
        ((LINE, [SUM]), (LINE, [S1]), "reduce_scatter"),
        ((LINE, [SUM]), (LINE, [R]), "all_reduce"),
        ((LINE, [SUM]), (Mesh([2]), [R]), "reduce_scatter"),
        ((LINE, [R]), (Mesh([3, 1]), [S0]), "local"),
        ((Mesh([2]), [R]), (LINE, [R]), "broadcast"),
        ((GRID, [SUM, SUM]), (GRID, [R, R]), "all_reduce"),
        ((GRID, [SUM, SUM]), (GRID, [S1, S0]), "reduce_scatter"),
        ((GRID, [SUM, R]), (GRID, [SUM, S0]), "local"),
        ((GRID, [SUM, S0]), (GRID, [R, R]), "reduce_scatter all_gather"),
        ((GRID, [S0, S1]), (GRID, [R, R]), "all_gather"),
        ((GRID, [S0, S1]), (GRID, [S1, S0]), "all_to_all"),
    ],
)
def test_the_cheapest_collectives_are_chosen(source, target, kinds):
    assert [step.kind for step in planned((11, 20), source, target).steps] == kinds.split()


def test_a_plan_prints_its_steps():
    assert str(planned((11, 20), (GRID, [SUM, S0]), (GRID, [R, R]))).splitlines()[1:] == [
        "  1. reduce_scatter(sum) among [0, 2], [1, 3]",
        "  2. all_gather among [0, 1, 2, 3]: 660 elements",
    ]


@pytest.mark.parametrize(
    ("kind", "argument", "words"),
    [
        *((Mesh, ranks, "list of ranks") for ranks in ([], 3, [[0, 1], [2]], [0.5], [-1], "01", None)),
        (Mesh, [1, 1], "must not repeat"),
        (Shard, "0", "must be an integer"),
        (Partial, "mean", "sum, prod, min, max, avg"),
    ],
)
def test_a_bad_mesh_or_placement_is_refused(kind, argument, words):
    with pytest.raises(DlaunchError, match=words):
        kind(argument)
