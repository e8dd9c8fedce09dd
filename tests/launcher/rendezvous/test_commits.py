"""Which commit an attempt resumes from, and which nodes it runs on after repeated failures."""

import pytest

from dlaunch.launcher.agent.interface import RestartRequested
from dlaunch.launcher.rendezvous.messages import RendezvousConfig

from .simulation import Job
from .test_joining import hosts_in_order


def training(nodes, least, most, step_time=0.5, **settings):
    job = Job(RendezvousConfig(least, most, 5, last_call=1, **settings), work=100, step_time=step_time)
    agents = [job.join() for _ in range(most)]
    job.run(2)
    agents += [job.join() for _ in range(nodes - most)]
    job.run(5)
    return job, agents


def fail(job, *agents, **details):
    for agent in agents:
        agent.fail(**details)
        job.run(5)


@pytest.mark.parametrize("victim", range(3))
def test_any_one_node_may_be_lost(victim):
    job, agents = training(4, 3, 3)
    step = max(job.stable.values())
    agents[victim].kill()
    job.run(20)
    assert 0 < step <= agents[3].starts[0][1].resume.commit.step


def test_losing_a_node_and_its_copy_fails_the_job_and_names_the_ranks():
    job, agents = training(5, 3, 3)
    agents[0].kill()
    agents[1].kill()
    job.finish(40)
    (cause,) = {agent.outcome.cause for agent in agents[2:]}
    assert "the training state is lost" in cause.message and "held ranks 0-1" in cause.message
    assert len(agents[2].starts) == 1


def test_a_successor_that_holds_nothing_still_knows_that_there_was_a_state():
    job, (first, spare) = training(2, 1, 1)
    first.kill()
    job.finish(40)
    assert "the training state is lost" in spare.outcome.cause.message


def test_a_restart_of_a_job_without_a_state_is_at_once_and_spends_none():
    job, agents = training(2, 2, 2, step_time=0)
    agents[1].post(RestartRequested())
    job.run(1)
    assert [(place.attempt, place.restarts) for _, place in agents[0].starts] == [(0, 0), (1, 0)]
    job.run(50)
    assert len(agents[0].starts) == 2


def test_a_node_that_is_the_cause_twice_running_is_replaced_by_a_spare():
    job, agents = training(3, 2, 2, step_time=0)
    fail(job, agents[1], agents[0], agents[1])
    assert hosts_in_order(job) == ["n0", "n1"]
    fail(job, agents[1])
    assert hosts_in_order(job) == ["n0", "n2"]
    assert agents[0].notes == ["warning: n1 was the cause twice running; n2 takes its place"]
    job.finish()
    assert {agent.outcome.exit_code for agent in agents} == {0}


@pytest.mark.parametrize(("least", "hosts"), [(1, ["n0"]), (2, ["n0", "n1"])])
def test_without_a_spare_it_is_left_out_only_if_the_job_may_shrink(least, hosts):
    job, agents = training(2, least, 2)
    fail(job, agents[1], agents[1])
    job.run(30)
    assert (hosts_in_order(job), len(agents[0].starts)) == (hosts, 3)
    assert any("goes on without it" in note for note in agents[0].notes) == (least == 1)


def test_a_failure_that_follows_the_rank_takes_the_host_back_and_ends_the_evictions():
    job, agents = training(3, 2, 2)
    fail(job, agents[1], agents[1], agents[2])
    assert hosts_in_order(job) == ["n0", "n1"]
    assert "followed rank 2 to n2, so it is the script's: n1 is taken back" in agents[0].notes[0]
    fail(job, agents[1], agents[1])
    assert hosts_in_order(job) == ["n0", "n1"]


def test_a_job_that_has_shrunk_takes_the_host_back_when_the_failure_comes_again():
    job, agents = training(3, 1, 3)
    fail(job, agents[2], agents[2], agents[0])
    assert hosts_in_order(job) == ["n0", "n1", "n2"]
    assert "come back on n0, so it is the script's: n2 is taken back" in agents[0].notes[0]
