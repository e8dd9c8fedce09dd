"""Ranks, helpers and nodes that never end; and nodes whose end is told by whoever started them."""

import signal

import pytest

from dlaunch.launcher.agent.agent import HELPER_TIMEOUT, PREPARE_TIMEOUT, SWEEP_TIMEOUT
from dlaunch.launcher.agent.supervision.supervisor_messages import RankPrompted
from dlaunch.launcher.rendezvous.messages import RendezvousConfig
from dlaunch.launcher.rendezvous.phases import HALT_MARGIN

from .simulation import Job
from .test_recovery import history, running_job


def causes(agents):
    return {(agent.outcome.exit_code, agent.outcome.cause.host) for agent in agents if agent.alive}


def test_ranks_that_ignore_the_signal_are_killed_after_the_grace():
    job, agents = running_job(2)
    agents[1].ignore_signals()
    agents[0].stop(signal.SIGTERM)
    job.run(job.rules.grace - 1)
    assert agents[1].processes.living
    job.finish(2)
    assert causes(agents) == {(143, "n0")}
    assert agents[1].notices == ["killing ranks 2-3: still running after --grace 25s"]


@pytest.mark.parametrize("signals", [[signal.SIGQUIT], [signal.SIGINT, signal.SIGINT]])
def test_an_impatient_user_does_not_wait_for_the_grace(signals):
    job, (agent,) = running_job(1)
    agent.ignore_signals()
    for signum in signals:
        agent.stop(signum)
    job.finish(0.1)
    assert agent.outcome.exit_code == 128 + signals[0]


@pytest.mark.parametrize("when", [0, 5], ids=["starting", "running"])
def test_stopped_helpers_are_woken_and_the_job_succeeds(when):
    job = Job(RendezvousConfig(2, 2))
    agents = [job.join(), job.join()]
    job.run(when)
    agents[1].trouble_helpers("stopped")
    job.finish(job.work + 2)
    assert {(agent.outcome.cause, agent.outcome.attempts) for agent in agents} == {(None, 1)}


@pytest.mark.parametrize(("when", "limit"), [(0, PREPARE_TIMEOUT), (5, 10 + HELPER_TIMEOUT)])
def test_stuck_helpers_are_killed_and_every_node_names_them(when, limit):
    job = Job(RendezvousConfig(2, 2), work=10)
    agents = [job.join(), job.join()]
    job.run(when)
    agents[1].trouble_helpers("stuck")
    job.finish(limit + 2)
    assert causes(agents) == {(125, "n1")}
    assert all("fork server on n1 did not answer" in agent.outcome.cause.message for agent in agents)
    assert agents[1].processes.helpers == "killed"


def test_stuck_helpers_do_not_outlast_a_stop():
    job, (agent,) = running_job(1)
    agent.trouble_helpers("stuck")
    agent.stop(signal.SIGTERM)
    job.finish(job.rules.grace + SWEEP_TIMEOUT + 1)
    assert agent.outcome.exit_code == 143
    assert "did not answer" in agent.notices[-1]


def test_a_node_that_never_reports_the_end_of_its_ranks_is_given_up():
    job, agents = running_job(3, least=2, max_restarts=1)
    agents[2].member.ranks_ended, agents[2].disturbed = lambda ports: None, True
    agents[0].fail()
    job.run(job.rules.grace + HALT_MARGIN + 3)
    assert history(agents[0]) == [(3, 0, 0), (2, 0, 1)]


def test_a_halt_waits_for_a_prompt_however_long_and_the_cause_stays():
    job, agents = running_job(2, work=600)
    agents[1].post(RankPrompted(rank := agents[1].running.first_rank, holds_halt=True))
    agents[1].fail()
    job.run(job.rules.grace + HALT_MARGIN + 3)
    assert rank not in agents[1].processes.signalled and not any(agent.outcome for agent in agents)
    agents[1].post(RankPrompted(rank, holds_halt=False))
    job.finish(5)
    assert causes(agents) == {(7, agents[1].node.host)}


def test_a_stop_on_another_node_reaches_the_node_whose_prompt_holds_the_halt():
    job, agents = running_job(2)
    agents[1].post(RankPrompted(agents[1].running.first_rank, holds_halt=True))
    agents[1].fail()
    job.run(3)
    agents[0].stop(signal.SIGTERM)
    job.run(3)
    assert not agents[1].halts[-1].after_failure


def listed(hosts, least, most, **settings):
    """As the ssh launcher starts them. The spares come first, and the others one by one."""
    names = [f"n{number}" for number in range(hosts)]
    config = RendezvousConfig(least, most, expected_hosts=names[:most], started_nodes=hosts, **settings)
    job = Job(config, work=60)
    for number in reversed(range(hosts)):
        job.join(names[number], rank=number if number < most else None)
        job.run(1)
    return job, job.agents[::-1]


def test_a_quick_spare_does_not_take_the_rank_of_a_listed_host():
    job, agents = listed(3, 2, 2, last_call=0)
    job.finish()
    assert [history(agent) for agent in agents] == [[(2, 0, 0)], [(2, 1, 0)], []]


@pytest.mark.parametrize("victim", [0, 1], ids=["other", "leader"])
@pytest.mark.parametrize("restarts", [0, 1])
def test_a_node_that_is_known_to_have_ended_is_not_waited_for(victim, restarts):
    job, agents = listed(2, 2, 2, node_timeout=300, max_restarts=restarts)
    assert job.leader() is agents[1]
    agents[victim].kill_and_tell()
    job.finish(1)
    assert agents[1 - victim].outcome.cause.message == f"lost n{victim}"


def test_a_spare_replaces_a_node_that_is_known_to_have_ended_at_once():
    job, agents = listed(3, 2, 2, node_timeout=300, max_restarts=1)
    agents[1].kill_and_tell()
    job.run(2)
    assert history(agents[2]) == [(2, 1, 1)]


def test_a_job_waits_for_a_host_that_may_return_until_it_is_given_up():
    job, agents = listed(2, 2, 2, node_timeout=300, max_restarts=3)
    agents[1].kill_and_tell(may_return=True)
    job.run(20)
    job.join("n1", rank=1)
    job.run(2)
    back = job.agents[-1]
    assert history(back) == [(2, 1, 1)]
    back.kill_and_tell(may_return=True)
    job.run(20)
    assert agents[0].outcome is None
    back.kill_and_tell()
    job.finish(1)
    assert agents[0].outcome.cause.message == "lost n1"
