"""A store that loses the job's keys, restarts or freezes, at any moment."""

import random

import pytest

from dlaunch.launcher.errors import EXIT_TIMEOUT
from dlaunch.launcher.rendezvous import wire
from dlaunch.launcher.rendezvous.messages import RendezvousConfig

from .simulation import Job
from .test_recovery import NODE_TIMEOUT, history, running_job

EMPTIED = "the job lost the store: it no longer has the job's keys"


def messages(agents):
    return {agent.outcome.cause and agent.outcome.cause.message for agent in agents if agent.alive}


def served_by(host, rules, **options):
    """Three nodes. Node 0 leads."""
    job = Job(rules, **options)
    return job, [job.join(serves_store=number == host, store_host=f"n{host}") for number in range(3)]


@pytest.mark.parametrize("also", ["nothing", "a rank fails", "the leader dies", "a node joins"])
def test_an_emptied_store_gives_every_node_one_verdict(also):
    job, agents = running_job(3, least=2, max_restarts=5)
    agents = list(agents)
    job.empty_store()
    actions = {"a rank fails": agents[1].fail, "the leader dies": agents[0].kill, "a node joins": job.join}
    actions.get(also, list)()
    job.run(NODE_TIMEOUT + 2 if also == "the leader dies" else 2)
    assert messages(agents) == {EMPTIED}


@pytest.mark.parametrize("loss", ["old snapshot", "eviction"])
def test_a_store_that_has_lost_only_some_writes_gives_the_same_verdict(loss):
    job, agents = running_job(2, max_restarts=5)
    snapshot = dict(job.registers)
    agents[1].fail()
    job.run(2)
    if loss == "eviction":
        del snapshot[wire.STATE_KEY.encode()]
    job.empty_store(snapshot)
    job.finish(2)
    assert messages(agents) == {EMPTIED}


def test_a_store_that_comes_back_with_its_keys_costs_nothing():
    job, agents = running_job(2)
    job.empty_store(job.registers)
    job.finish()
    assert messages(agents) == {None}


@pytest.mark.parametrize("fault", ["restart", "empty", "silent"])
def test_a_store_that_goes_during_the_rendezvous_is_waited_for(fault):
    job = Job(RendezvousConfig(3, 3))
    job.join().kill()  # so that the others know a later epoch than a new store begins with
    agents = [job.join(), job.join()]
    job.run(10)
    if fault == "empty":
        job.empty_store()
    else:
        (job.restart_store if fault == "restart" else job.freeze_store)(5 * NODE_TIMEOUT)
    agents.append(job.join())
    job.finish()
    assert [len(agent.starts) for agent in agents] == [1, 1, 1]
    assert messages(agents) == {None}


def test_a_store_that_never_comes_back_is_waited_for_until_the_join_timeout():
    job = Job(RendezvousConfig(2, 2, join_timeout=100))
    agent = job.join()
    job.after(5, job.restart_store, 1000)
    job.finish(101)
    assert (agent.outcome.exit_code, round(agent.finished_at)) == (EXIT_TIMEOUT, 100)


@pytest.mark.parametrize("host", [0, 1], ids=["leader", "other"])
@pytest.mark.parametrize(
    "rules", [RendezvousConfig(3, 3), RendezvousConfig(1, 3, 5)], ids=["fixed", "elastic"]
)
def test_a_stores_node_that_wakes_too_late_blames_itself(host, rules):
    job, agents = served_by(host, rules, work=1000)
    job.after(5, job.freeze_store, 60)
    job.finish(65 + 2 * NODE_TIMEOUT + 5)
    assert {agent.outcome.cause.kind for agent in agents} == {"store-lost"}
    assert all(f"lost the store on n{host}" in message for message in messages(agents))
    assert "that node was frozen" in agents[host].outcome.cause.message
    assert len(agents[host].starts) == 1


@pytest.mark.parametrize("victim", [0, 2], ids=["leader", "other"])
def test_a_pause_of_the_whole_job_is_not_blamed_for_a_node_that_is_lost_later(victim):
    job, agents = served_by(1, RendezvousConfig(2, 3, 1, last_call=1), work=200)
    job.run(5)
    for agent in agents:
        agent.freeze(100)
    job.after(105, agents[victim].kill)
    job.finish()
    assert [(nnodes, restarts) for nnodes, _, restarts in history(agents[1])] == [(3, 0), (2, 1)]
    assert messages(agents) == {None}


@pytest.mark.parametrize("fault", ["empty", "restart", "freeze"])
def test_no_schedule_blames_a_node_for_a_fault_of_the_store(fault):
    ended = 0
    for seed in range(60):
        chance = random.Random(seed)
        rules = RendezvousConfig(chance.choice([1, 3]), 3, 2, join_timeout=40, last_call=1, node_timeout=5)
        job = Job(rules, seed, work=8, delay=chance.choice([0.001, 0.3]), loss=chance.choice([0, 0.1]))
        host = chance.randrange(3) if fault == "freeze" else None
        for number in range(3):
            job.after(
                chance.uniform(0, 2), lambda job=job, serves=number == host: job.join(serves_store=serves)
            )
        job.after(chance.uniform(3, 8), lambda job=job: job.agents[0].fail())
        seconds = () if fault == "empty" else (chance.uniform(3, 9),)
        job.after(chance.uniform(2 if fault == "freeze" else 0, 9), getattr(job, f"{fault}_store"), *seconds)
        job.run(200)
        assert not any(agent.active for agent in job.agents), seed
        causes = [agent.outcome.cause for agent in job.agents if agent.outcome.cause]
        assert {cause.kind for cause in causes} <= {"store-lost", "startup"}, (seed, causes)
        ended += bool(causes)
    assert 10 <= ended < 60, "the faults must bite, but not always"
