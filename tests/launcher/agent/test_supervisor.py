"""What each rank is due, given what has happened to it and to the others."""

import dataclasses
import math
import signal

import pytest

from dlaunch.launcher.agent.supervision import supervisor as s
from dlaunch.launcher.agent.supervision import supervisor_messages as messages
from dlaunch.launcher.agent.supervision.grace import Activity
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rendezvous.messages import Halt

AFTER_FAILURE = Halt(signal.SIGTERM, 3, after_failure=True)


def running(count, is_python=True):
    ranks, numbers = s.Supervisor("node"), range(10, 10 + count)
    ranks.handle(messages.RankGroup(numbers, frozenset(() if is_python else numbers)), 0)
    ranks.start()
    for spawn in ranks.step(0):
        ranks.handle(messages.RankStarted(spawn.rank), 0)
    return ranks


def halted(ranks, halt, needs_signal=True):
    ranks.stop(halt)
    assert ranks.step(0)[-1] == messages.PrepareStop(halt)
    ranks.handle(messages.StopPrepared(halt, needs_signal), 0)
    return ranks.step(0)


def raised(rank):
    return Failure("exception", "ValueError", 1, "node", rank)


def test_ranks_start_a_window_at_a_time_and_none_after_a_halt():
    ranks = s.Supervisor("node")
    ranks.handle(messages.RankGroup(range(100)), 0)
    ranks.start()
    assert ranks.step(0) == [messages.SpawnRank(rank) for rank in range(s.SPAWN_WINDOW)]
    ranks.handle(messages.RankStarted(0), 0)
    assert ranks.step(0) == [messages.SpawnRank(s.SPAWN_WINDOW)]
    assert halted(ranks, AFTER_FAILURE) == [messages.SignalRank(0, signal.SIGTERM, False)]
    ranks.handle(messages.RankStarted(1), 0)
    assert ranks.step(0) == [messages.SignalRank(1, signal.SIGTERM, False)]
    assert ranks.living == list(range(s.SPAWN_WINDOW + 1))


def test_no_rank_is_signalled_twice():
    ranks = running(2)
    assert len(halted(ranks, AFTER_FAILURE)) == 2
    assert halted(ranks, Halt(signal.SIGINT, 25)) == []


@pytest.mark.parametrize(
    ("is_python", "signum", "to_group"),
    [(True, signal.SIGTERM, False), (True, signal.SIGINT, True), (False, signal.SIGTERM, True)],
)
def test_term_spares_the_children_of_a_python_rank(is_python, signum, to_group):
    ranks = running(1, is_python)
    assert halted(ranks, Halt(signum, 25)) == [messages.SignalRank(10, signum, to_group)]
    assert ranks.signalled_groups == [10] * to_group


def test_a_signal_that_the_scheduler_has_sent_is_not_repeated():
    ranks = running(1)
    assert halted(ranks, Halt(signal.SIGTERM, 25), needs_signal=False) == [messages.SignalRank(10, 0, False)]
    assert ranks.signalled_groups == [10]


def test_a_rank_that_has_raised_gets_time_to_exit_by_itself():
    ranks = running(2)
    ranks.handle(messages.RankReported(10, raised(10)), 0)
    assert ranks.step(0) == [raised(10)]
    assert [action.rank for action in halted(ranks, AFTER_FAILURE)] == [11]
    ranks.spare_only_the_saving([Activity(10)])
    assert ranks.deadline() == math.inf
    ranks.spare_none()
    assert ranks.deadline() == s.OWN_EXIT
    assert [action.rank for action in ranks.step(s.OWN_EXIT)] == [10]


def test_a_victim_is_stopped_once_its_exit_handlers_have_run_and_the_cause_once_it_is_in_mpi_finalize():
    ranks = running(2)
    ranks.handle(messages.RankReported(10, raised(10)), 0)
    ranks.handle(messages.RankReported(11, dataclasses.replace(raised(11), blame="peer-gone")), 0)
    assert halted(ranks, AFTER_FAILURE) == []
    for rank in (10, 11):
        ranks.handle(messages.ExitHandlersRan(rank), 0.1)
    assert [action.rank for action in ranks.step(0.1)] == [11]
    ranks.handle(messages.ExitHandlersRan(10, in_mpi_finalize=True), 0.2)
    assert [action.rank for action in ranks.step(0.2)] == [10]


def test_during_a_common_save_only_ranks_that_have_no_part_in_it_are_signalled():
    ranks = running(2)
    assert halted(ranks, dataclasses.replace(AFTER_FAILURE, saving=True)) == []
    ranks.spare_only_the_saving([Activity(10, saving=True), Activity(11)])
    assert [action.rank for action in ranks.step(s.OWN_EXIT)] == [11]


def test_a_rank_fails_once_and_not_by_dying_when_told_to():
    ranks = running(3)
    ranks.handle(messages.RankReported(10, raised(10)), 0)
    ranks.handle(messages.RankExited(10, Failure("exit", "exited with status 1", 1)), 0)
    assert ranks.step(0) == [raised(10)]
    halted(ranks, AFTER_FAILURE)
    ranks.handle(messages.RankExited(11, Failure("signal", "was killed by SIGTERM", 143)), 0)
    ranks.handle(messages.RankReported(12, raised(12)), 0)
    assert [(failure.rank, failure.blame) for failure in ranks.step(0)] == [(12, "victim")]


def test_only_the_first_rank_to_leave_is_a_suspect():
    ranks = running(2)
    for rank in (11, 10):
        ranks.handle(messages.RankExited(rank, None), 0)
    assert [(failure.rank, failure.blame) for failure in ranks.step(0)] == [(11, "suspect")]
    assert ranks.living == []


def test_ranks_that_die_with_their_parent_are_not_to_blame():
    ranks, death = running(2), Failure("node-lost", "the fork server was killed", 125)
    ranks.handle(messages.ParentDied(death), 0)
    for rank in (10, 11):
        ranks.handle(
            messages.RankExited(rank, Failure("signal", "was killed by SIGKILL", 137, "node", rank)), 0
        )
    assert ranks.step(0) == [death]
