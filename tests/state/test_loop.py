"""Which steps a loop runs and commits, and what it draws in them."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlaunch
from dlaunch.launcher.commits.client import StateError
from dlaunch.state.batches import Batches, Start
from dlaunch.state.interval import IntervalEstimate
from support.jobs import run
from support.programs import program


def test_commits_come_at_multiples_of_every_and_after_the_last_step(agent):
    assert list(agent.state({}, every=3).steps(7)) == list(range(7))
    assert agent.steps == [3, 6, 7]
    agent.restart()
    state = agent.state({}, every=3)
    assert (state.step, list(state.steps(7)), list(state.steps(10))) == (7, [], [7, 8, 9])
    assert agent.steps == [9, 10]


def test_a_step_that_is_left_is_not_finished(agent):
    state = agent.state({}, every=1)
    for step in state.steps(9):
        if step == 1:
            break
    with pytest.raises(ZeroDivisionError):
        for step in state.steps(9):
            1 / (step - 2)
    assert [step for step, _ in zip(state.steps(9), "ab", strict=False)] == [2, 3]
    state.commit()
    assert (state.step, agent.steps) == (4, [1, 2, 3, 4, 4])


def test_a_commit_within_a_step_counts_that_step_and_is_made_again_at_its_end(agent):
    state = agent.state({}, every=100)
    for step in state.steps(9):
        if step in (1, 4):
            state.commit()
            assert agent.steps[-1] == state.step == step + 1
        if step == 4:
            break
    assert agent.steps == [2, 2, 5]


@pytest.mark.parametrize("killed_in", [1, 2, 3, 5, 6])
def test_draws_in_and_between_loops_are_those_of_an_undisturbed_run(agent, killed_in):
    def train(until):
        random.seed(0)
        np.random.seed(0)
        generators = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
        state = agent.state({"generators": generators, "drawn": []}, every=1)
        generators = [*generators, random, np.random]
        state.commit()
        setting_up = [generator.random() for generator in generators]
        for epoch in (1, 2, 3):
            random.random()  # as iter(loader) does
            for step in state.steps(2 * epoch):
                if step == until:
                    return None
                state["drawn"].append([generator.random() for generator in generators])
        return setting_up, state["drawn"], random.random()

    expected = train(None)
    train(killed_in)
    agent.restart()
    train(agent.point.step)
    agent.restart()
    assert train(None) == expected


def test_auto_commits_when_the_agreed_interval_is_over(agent, monkeypatch):
    proposals = iter([2, 5, 3, 3, 3])
    monkeypatch.setattr(IntervalEstimate, "propose", lambda *_, **__: next(proposals))
    list(agent.state({}).steps(11))
    assert agent.steps == [1, 2, 4, 9, 11]


def intervals(step_times, waits):
    estimate, proposals = IntervalEstimate(1), [1]
    for step_time, wait in zip(step_times, waits, strict=False):
        estimate.add_time(step_time * proposals[-1], steps=proposals[-1])
        proposals.append(estimate.propose(preparing=0.001, waiting=wait, copying=0.005))
    return proposals[1:]


def test_auto_grows_by_a_bounded_factor_to_just_under_two_percent():
    proposals = intervals([0.001] * 9, itertools.repeat(0.001))
    assert proposals[:4] == [4, 16, 64, 256]
    assert 0.014 < 0.012 / (proposals[-1] * 0.001) < 0.02
    assert intervals([10] * 3, [0] * 3) == [1] * 3


def test_auto_is_not_misled_by_first_touches_a_slow_first_step_or_one_slow_commit():
    calm = intervals([0.1] * 9, [0] * 9)
    disturbed = intervals([30] + [0.1] * 8, [1, 1, 0, 0, 2, 0, 0, 0, 0])
    assert (max(disturbed), disturbed[-1]) == (max(calm), calm[-1])
    assert intervals([0.1] * 9, [0.5] * 9)[-1] > 20 * calm[-1]


def global_batches(length, batch_size, seed, size, first, count):
    ranks = [Batches(length, batch_size, seed, lambda r=rank: Start(first, r, size)) for rank in range(size)]
    steps = list(itertools.islice(zip(*ranks, strict=True), count))
    assert all(max(map(len, shares)) - min(map(len, shares)) <= 1 for shares in steps)
    return [list(itertools.chain(*shares)) for shares in steps]


@given(st.integers(1, 60), st.integers(1, 70), st.integers(0, 2**70), st.integers(1, 5), st.integers(0, 3))
def test_batches_depend_on_step_and_seed_alone_and_each_epoch_has_each_index_once(
    length, batch_size, seed, size, first
):
    count = 3 * length // batch_size + 4
    batches = global_batches(length, batch_size, seed, 1, 0, count)
    assert global_batches(length, batch_size, seed, size, first, count - first) == batches[first:]
    assert {len(batch) for batch in batches} == {batch_size}
    indices = list(itertools.chain(*batches))
    for epoch in range(3):
        assert sorted(indices[epoch * length : (epoch + 1) * length]) == list(range(length))


def test_epochs_are_shuffled_evenly_and_the_same_in_every_release():
    epochs = global_batches(4, 4, 0, 1, 0, 12_000)
    counts = np.unique(epochs, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert abs(counts - 500).max() < 90
    assert global_batches(4, 4, 1, 1, 0, 20) != epochs[:20]
    assert global_batches(10**12, 2, 0, 1, 10**9, 1) == [[300651503215, 225388569663]]


def test_batches_begin_at_the_step_of_the_moment_however_far_a_loader_has_read(agent):
    state = agent.state({})
    batches = state.batches(5, 2, shuffle=False)
    assert list(itertools.islice(batches, 4)) == [[0, 1], [2, 3], [4, 0], [1, 2]]
    early = iter(batches)
    list(state.steps(2))
    assert (next(early), next(iter(batches)), next(batches), next(batches)) == (
        [0, 1],
        [4, 0],
        [4, 0],
        [1, 2],
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dlaunch.State([1]), "takes a dict"),
        (lambda: dlaunch.State({1: 1}), "keys are names"),
        (lambda: dlaunch.State({}, every=0), "every.* at least 1, not 0"),
        (lambda: dlaunch.State({}, every="10m"), "every.* not '10m'"),
        (lambda: dlaunch.State({"w": 1}, replicated="w"), "replicated takes a list"),
        (lambda: list(dlaunch.State({"w": 1}, ["v"]).steps(1)), "replicated names 'v', which is not"),
        (lambda: dlaunch.State({}).steps(1e3), "number of steps must be an integer"),
        (lambda: dlaunch.State({}).batches(0, 1), "length must be an integer of at least 1"),
        (lambda: [dlaunch.State({}), dlaunch.State({})], "only one State"),
    ],
)
def test_bad_arguments_are_refused(no_launcher, call, message):
    with pytest.raises(StateError, match=message):
        call()


def test_a_rank_cannot_make_a_second_state(agent):
    agent.state({})
    with pytest.raises(StateError, match="only one State"):
        dlaunch.State({})


def test_outside_dlaunch_the_loop_just_runs(no_launcher, capsys, monkeypatch):
    for _ in range(2):
        state = dlaunch.State({"x": 1}, every=1)
        assert list(state.steps(3)) == [0, 1, 2]
        state.commit()
        del state
    assert capsys.readouterr().err.count("keeps nothing") == 1
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert next(dlaunch.State({}).batches(9, 5, shuffle=False)) == [3, 4]


def test_a_state_imports_no_framework_that_the_script_has_not():
    job = run(program("state/imported.py"))
    assert not {"torch", "paddle", "jax", "mpi4py", "safetensors", "asyncio"} & set(job.stdout.split())
    assert "dlaunch.state" in job.stdout.split()
