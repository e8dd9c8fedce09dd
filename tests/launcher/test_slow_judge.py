"""Which rank is named, and why, from seeded step times."""

import pytest

from dlaunch.launcher import codec
from dlaunch.launcher.steps.work import GpuClock
from support.lockstep import Lockstep

LAYOUTS = {"8 ranks": {}, "2 ranks": {"ranks": 2}, "2 hosts": {"hosts": 2, "ranks": 4}}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)

# What gives a rank 20% more work, and what the report says of it
FAULTS = {
    "function": (lambda step: {"augment": 0.2}, "function", "augment (train.py:20)"),
    "common function": (lambda step: {"code": 1.2}, "function", "forward (train.py:10)"),
    "loader": (lambda step: {"loading": 0.2, "worker": 1.2}, "data", "decode (data.py:14)"),
    "collection": (lambda step: {"collecting": 1.6 * (step % 8 == 0)}, "gc", "the garbage collector"),
    "quota": (lambda step: {"throttled": 1.0 * (step % 5 == 0)}, "cpu", "a CPU quota"),
    "starved": (lambda step: {"starved": 0.2}, "cpu", "waiting for a CPU"),
}


def on(ranks, parts):
    return lambda rank, step, _: parts(step) if rank in ranks else {}


@layouts
@pytest.mark.parametrize("step", [0.02, 1.0])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fifth_more_work_is_named_once_within_50_steps_or_30_seconds(fault, step, layout):
    parts, cause, where = FAULTS[fault]
    for seed in range(2):
        job = Lockstep(on([1], parts), step=step, seed=seed, **layout)
        (finding,) = job.run(2000 * step, until_found=True)
        assert job.steps <= 40 or job.seconds <= 25  # which leaves room for the warm-up
        (slow,) = finding.slow
        assert (slow.rank, slow.host, slow.cause, slow.where) == (1, "node0", cause, where)
        assert slow.excess == pytest.approx(0.2, abs=0.05)
        assert finding.text.startswith(f"rank 1 on node0 slows the job: it works {slow.excess:.0%} longer")
        assert where.removeprefix("the ") in finding.text
    job.judge.interrupt()  # as at a restart
    assert job.run(max(20, 50 * step)) == []


NO_ALARM = {
    "even": lambda rank, step, random: {},
    "5% more": on([1], lambda step: {"code": 1.05}),
    "logging": on([0], lambda step: {"augment": 3.0 * (step % 5 == 0)}),
    "saving": on(
        [0], lambda step: {"augment": 100.0 * (step % 100 == 0), "collecting": 0.5 * (step % 100 == 0)}
    ),
    "one collection": on([1], lambda step: {"collecting": 100.0 * (step == 300)}),
    "one stuck read": on([1], lambda step: {"loading": 100.0 * (step == 300)}),
    "a slow start": on([1], lambda step: {"augment": 1.0 * (step < 20)}),
    "all collect at once": lambda rank, step, random: {"collecting": 5.0 * (step % 10 == 0)},
    "all have one quota": lambda rank, step, random: {"throttled": random.uniform(1, 3)},
    "busy waits on shared cores": lambda rank, step, random: (
        {"code": (share := random.uniform(0.1, 1.0)), "starved": 1.2 - share}
    ),
    "a busy machine": lambda rank, step, random: {"starved": random.uniform(0.5, 1.5) * (1 + rank % 2)},
}


@layouts
@pytest.mark.parametrize("step", [0.05, 1.0])
@pytest.mark.parametrize("case", NO_ALARM)
def test_no_alarm_and_hardly_any_sampling(case, step, layout):
    job = Lockstep(NO_ALARM[case], step=step, **layout)
    assert job.run(500 * step) == []
    assert job.sampled <= 0.1 * job.seconds


def test_ranks_that_happen_to_share_a_core_are_no_alarm_but_one_that_starves_alone_is():
    def starved(ranks):
        return Lockstep(on(ranks, lambda step: {"starved": 1.0}), ranks=5, step=0.05, is_crowded=True).run(30)

    assert starved([1, 2]) == []
    assert [slow.where for finding in starved([1]) for slow in finding.slow] == ["waiting for a CPU"]


def test_on_a_busy_machine_a_rank_must_starve_far_more_than_the_others():
    job = Lockstep(lambda rank, step, _: {"starved": 8.0 if rank == 1 else 1.0}, ranks=2, step=0.02)
    assert [(slow.rank, slow.cause) for finding in job.run(30) for slow in finding.slow] == [(1, "cpu")]


def test_a_quota_that_all_share_does_not_hide_a_slow_rank():
    job = Lockstep(lambda rank, step, _: {"throttled": 3.0, "augment": 0.2 * (rank == 5)}, step=0.02)
    (finding,) = job.run(30)
    assert (finding.slow[0].rank, finding.slow[0].excess) == (5, pytest.approx(0.2, abs=0.03))


IN_TURN = {
    "the script's own code": lambda rank, step, random: {"code": random.uniform(0.2, 1.8)},
    "garbage collector": lambda rank, step, random: {"collecting": 8.0 * (step % 11 == 3 * rank % 11)},
    "waiting for data": lambda rank, step, random: {"loading": 2.0 * (random.random() < 0.2)},
}


@layouts
@pytest.mark.parametrize("step", [0.05, 1.0])
@pytest.mark.parametrize("cause", IN_TURN)
def test_a_different_rank_each_step_blames_none(cause, step, layout):
    for seed in range(2):
        (finding,) = Lockstep(IN_TURN[cause], step=step, seed=seed, **layout).run(600 * step)
        assert finding.text.startswith("a different rank slows each step")
        assert cause in finding.text
        assert finding.slow == []


@pytest.mark.parametrize("parts", [{"augment": 0.5}, {"code": 1.5}])
def test_several_slow_ranks_are_each_named_and_do_not_count_as_taking_turns(parts):
    def extra(rank, step, random):
        return {name: share * random.gauss(1, 0.02) for name, share in parts.items() if rank in (1, 3, 4, 6)}

    findings = Lockstep(extra, step=0.05).run(60)
    assert sorted(slow.rank for finding in findings for slow in finding.slow) == [1, 3, 4, 6]
    assert len(findings) == 4


def test_a_collection_that_is_long_and_rare_is_found_though_few_steps_are_timed():
    job = Lockstep(on([1], lambda step: {"collecting": 60.0 * (step % 200 == 0)}), ranks=2)
    assert [slow.cause for finding in job.run(25) for slow in finding.slow] == ["gc"]


def test_a_rank_that_becomes_slow_later_is_named_as_soon():
    job = Lockstep(on([2], lambda step: {"augment": 0.2 * (step > 500)}), step=1.0)
    (finding,) = job.run(1000, until_found=True)
    assert finding.slow[0].rank == 2
    assert 500 < job.steps <= 550


@pytest.mark.parametrize("fault", ["function", "loader", "quota", "starved"])
def test_a_host_whose_ranks_are_all_slow_is_named_as_one(fault):
    parts, cause, where = FAULTS[fault]
    (finding,) = Lockstep(on(range(4, 8), parts), hosts=2, step=0.05).run(40)
    assert finding.text.startswith("host node1 slows the job: its ranks 4-7 work")
    assert [(slow.rank, slow.cause, slow.where) for slow in finding.slow] == [
        (rank, cause, where) for rank in range(4, 8)
    ]


@layouts
@pytest.mark.parametrize("head_start", [0.0, 0.3, 1.0])
def test_equally_slow_loaders_blame_no_rank_even_if_some_have_a_head_start(head_start, layout):
    def extra(rank, step, _):
        return {"worker": 5.0, "loading": 4.0 * (1 - head_start * (rank != 1))}

    (finding,) = Lockstep(extra, step=0.02, **layout).run(60)
    assert finding.text.startswith("all ranks mostly wait for data")
    assert finding.text.endswith("worker is in decode (data.py:14), called by __getitem__ (data.py:8)")
    assert finding.slow == []


def test_a_slow_loader_is_compared_with_a_usual_loader_if_that_sets_the_pace_next():
    def extra(rank, step, _):
        return {"worker": 10.0, "loading": 9.0} if rank == 1 else {"worker": 8.0}

    (finding,) = Lockstep(extra, ranks=2).run(40)
    assert finding.slow[0].excess == pytest.approx(0.25, abs=0.07)


def test_a_gpu_is_named_if_the_driver_holds_it_below_the_others():
    def findings(own, others):
        gpus = {rank: GpuClock(rank, *(own if rank == 3 else others)) for rank in range(8)}
        return Lockstep(NO_ALARM["even"], step=0.05, gpu=gpus, is_host_time=True).run(10)

    (finding,) = findings((0.5, "heat"), (1.0,))
    assert finding.text == (
        "rank 3 on node0 slows the job: its GPU is throttled by heat, to 50% of a usual rank's clock"
    )
    assert (finding.slow[0].cause, finding.slow[0].excess) == ("gpu", 1.0)
    assert findings((0.5,), (1.0,)) == []  # it idles
    assert findings((0.7, "its power cap"), (0.75, "its power cap")) == []


def test_a_figure_that_is_the_hosts_says_so():
    (finding,) = Lockstep(on([1], FAULTS["function"][0]), step=0.05, is_host_time=True).run(10)
    assert "a step on the host, against" in finding.text


def test_a_nodes_answer_does_not_grow_with_its_ranks():
    def size(**options):
        job = Lockstep(NO_ALARM["even"], **options)
        job.run(1)
        return len(codec.dumps(job.nodes[0]))

    assert size(ranks=64) < 1.1 * size(ranks=8)
