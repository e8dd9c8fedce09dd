"""Which waits are in vain once rank 1 has left."""

import pytest

from dlaunch.launcher.agent.monitors.departures import PATIENCE, DepartureJudge
from dlaunch.launcher.failure.views import RankView, Wait

AT_WORK = None


def wait(name, peers=None, quiet=10, **facts):
    return Wait(name, 10, quiet, peers, **facts)


def job(first, last, has_left=True):
    return [
        RankView(0, "host", 1, "waiting", wait=first),
        RankView(1, "host", 2, "finishing", has_left=has_left),
        RankView(2, "host", 3, "waiting" if last else "running", wait=last),
    ]


@pytest.mark.parametrize(
    ("first", "last", "waiters"),
    [
        (wait("barrier", needs_all=True), AT_WORK, [0]),
        (wait("barrier", [0, 2], needs_all=True), AT_WORK, []),
        (wait("all_reduce", needs_all=True), wait("all_reduce", quiet=0, needs_all=True), []),
        (wait("bcast"), AT_WORK, []),  # the root may have done its part
        (wait("bcast", has_threads=True), wait("bcast", has_threads=True), [0, 2]),
        (wait("bcast"), wait("recv", [0]), [0]),
        (wait("bcast", has_threads=True), wait("recv", [0]), []),
        (wait("recv", [1], has_threads=True), AT_WORK, [0]),
        (wait("recv", [2]), wait("recv", [1]), [2]),
        (wait("recv", [2]), wait("recv", [0]), []),  # a stall, but not rank 1's doing
        (wait("Wait"), wait("Wait"), [0, 2]),
        (wait("Wait"), wait("Wait", quiet=0), []),
        (wait("Wait"), wait("Wait", has_threads=True), []),
    ],
)
def test_a_wait_is_in_vain_only_if_nobody_can_end_it(first, last, waiters):
    judge = DepartureJudge()
    assert judge.observe(job(first, last), 0) is None
    departure = judge.observe(job(first, last), PATIENCE)
    assert (departure and (departure.rank, sorted(departure.waits))) == ((1, waiters) if waiters else None)


def test_a_rank_that_came_back_is_given_the_whole_time_again():
    judge, stuck = DepartureJudge(), wait("recv", [1])
    for now, has_left in enumerate([True, False, True]):
        assert judge.observe(job(stuck, AT_WORK, has_left), 10 * now) is None
