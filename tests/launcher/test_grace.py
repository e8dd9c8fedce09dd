"""The grace after a failure across nodes, in virtual time."""

import signal

import pytest

from dlaunch.launcher.agent.supervision.grace import Activity, ExamineRanks, RanksExamined

from .rendezvous import simulation
from .rendezvous.test_recovery import running_job


@pytest.fixture(autouse=True)
def examinable_ranks(monkeypatch):
    """A node's ranks are at work until its `blocked_from`."""
    perform = simulation.Processes.perform

    def examine_or_perform(self, action):
        if not isinstance(action, ExamineRanks):
            return perform(self, action)
        idle = "blocked" if self.job.now >= getattr(self.agent, "blocked_from", 0) else ""
        return self.agent.post(RanksExamined([Activity(rank, idle) for rank in self.living]))

    monkeypatch.setattr(simulation.Processes, "perform", examine_or_perform)


def failing_job(work_left, **rules):
    """Node 0 fails and is blocked. Node 1 works on."""
    job, agents = running_job(2, work=9999, **rules)
    for agent in agents:
        agent.ignore_signals()
    agents[1].blocked_from = job.now + work_left
    agents[0].fail()
    return job, agents


@pytest.mark.parametrize(("work_left", "ends"), [(0, 3), (100, 100)])
def test_all_nodes_restart_as_soon_as_none_is_at_work(work_left, ends):
    job, agents = failing_job(work_left, grace=600, max_restarts=1)
    job.run(ends - 0.1)
    assert all(len(agent.processes.living) == 2 and len(agent.starts) == 1 for agent in agents)
    job.run(1)
    assert all(len(agent.starts) == 2 for agent in agents)


def test_every_verdict_names_those_that_the_whole_grace_was_too_short_for():
    job, agents = failing_job(9999, grace=100)
    job.run(99)
    assert all(agent.processes.living for agent in agents)
    job.finish(2)
    assert {(agent.outcome.exit_code, agent.outcome.cut_short) for agent in agents} == {(7, "ranks 2-3")}


def test_a_late_stop_does_not_outlast_the_coordinators_patience():
    job, agents = failing_job(9999, grace=100)
    job.run(90)
    agents[1].stop(signal.SIGTERM)
    job.finish(15)
    assert {agent.outcome.cut_short for agent in agents} == {"ranks 2-3"}


@pytest.mark.parametrize(("max_restarts", "works_on"), [(0, True), (1, False)])
def test_a_node_that_is_cut_off_hurries_only_if_the_job_may_go_on_without_it(max_restarts, works_on):
    job, agents = failing_job(9999, grace=100, max_restarts=max_restarts)
    agents[1].cut(9999)
    job.run(job.rules.node_timeout + 2)
    assert bool(agents[1].processes.living) == works_on
    job.run(100)
    assert agents[1].outcome.cut_short == "ranks 2-3"
