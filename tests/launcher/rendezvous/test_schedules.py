"""Seeded schedules of faults. The simulation checks its rules at every step, and at the end."""

import dataclasses
import random
import signal

import pytest

from dlaunch.launcher.agent.agent import PREPARE_TIMEOUT
from dlaunch.launcher.rendezvous.messages import RendezvousConfig

from .simulation import Job

BATCHES, SEEDS_IN_BATCH = 8, 50


def strike(job, chance):
    living = [agent for agent in job.agents if agent.active]
    if not living:
        return
    victim = job.leader() if chance.random() < 0.4 else chance.choice(living)
    seconds = chance.choice([0.5, 2.5, 4.5, 5.5, 12]) + chance.random()
    phase = chance.choice(["gather", "run", "halt", "done"])

    def restart(agent):
        agent.kill()
        node = agent.node
        job.after(job.delay + chance.uniform(0, 3), job.join, node.host, node.nproc, node.claimed_rank)

    faults = [
        victim.kill,
        victim.fail,
        lambda: victim.fail(blame="victim"),
        lambda: victim.fail(retry=chance.random() < 0.7),
        lambda: victim.freeze(seconds),
        lambda: victim.cut(seconds),
        lambda: victim.stop(chance.choice([signal.SIGTERM, signal.SIGTERM, signal.SIGINT])),
        lambda: setattr(job.leader(), "fatal_commit", b'"phase":"%s"' % phase.encode()),
        lambda: restart(victim),
        lambda: [restart(agent) for agent in living],
        lambda: [agent.cut(seconds) for agent in living],
        lambda: (victim.usurp(), job.leader().fail(), chance.choice(living).fail()),
        job.join,
        victim.kill_and_tell,
        lambda: (victim.ignore_signals(), chance.choice(living).fail()),
        lambda: victim.trouble_helpers("stopped"),
        lambda: victim.trouble_helpers("stuck"),
    ]
    chance.choice(faults)()


def change_health(job, chance):
    if job.agents:
        agent = chance.choice(job.agents)
        agent.healthy, agent.check_time = chance.random() < 0.5, chance.choice([0.01, 0.5, 4, 9])


def play(seed, preflight=False, step_time=0):
    chance = random.Random(seed)
    least = chance.randint(1, 3)
    most = least + chance.choice([0, 0, 1, 2])
    rules = RendezvousConfig(
        least, most, chance.randint(0, 3), join_timeout=15, last_call=1, node_timeout=5, grace=3
    )
    rules = dataclasses.replace(rules, preflight=preflight)
    delay, loss = chance.choice([0.001, 0.05, 0.3]), chance.choice([0, 0, 0.1])
    job = Job(
        rules, seed, work=chance.uniform(2, 10), delay=delay, loss=loss, exit_time=chance.choice([0.1, 3])
    )
    job.step_time = step_time
    claiming = chance.choice([0, 0.5, 1])
    for number in range(chance.randint(least, most + 1)):
        rank = number if number < most and chance.random() < claiming else None
        job.after(chance.uniform(0, 2), job.join, None, chance.randint(1, 3), rank)
    for _ in range(chance.randint(1, 6)):
        job.after(chance.uniform(0, 12), strike, job, chance)
    for _ in range(chance.randint(1, 5) if preflight else 0):
        job.after(chance.uniform(0, chance.choice([2, 8])), change_health, job, chance)
    job.finish(2 * PREPARE_TIMEOUT)
    return job


@pytest.mark.parametrize("batch", range(BATCHES))
def test_no_schedule_of_faults_splits_or_hangs_a_job(batch):
    recoveries = takeovers = 0
    for seed in range(batch * SEEDS_IN_BATCH, (batch + 1) * SEEDS_IN_BATCH):
        try:
            job = play(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error!r}") from error
        recoveries += any(attempt > 0 for _, attempt in job.attempts)
        takeovers += job.leader().led_epoch > 1
    assert min(recoveries, takeovers) >= SEEDS_IN_BATCH // 10, "the faults must bite"


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(BATCHES // 2))
def test_no_schedule_seats_a_node_without_a_fresh_preflight(batch):
    recoveries = left_out = refusals = 0
    for seed in range(batch * SEEDS_IN_BATCH, (batch + 1) * SEEDS_IN_BATCH):
        try:
            job = play(seed, preflight=True)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error!r}") from error
        recoveries += any(attempt > 0 for _, attempt in job.attempts)
        left_out += any(agent.notices for agent in job.agents)
        refusals += any("is ill" in str(agent.outcome) for agent in job.agents)
    assert min(recoveries, left_out, refusals) >= 2, "the faults must bite"


@pytest.mark.parametrize("batch", range(BATCHES // 2))
def test_no_schedule_loses_a_stable_commit_in_silence_or_makes_ranks_commit_apart(batch):
    resumed = lost = 0
    for seed in range(batch * SEEDS_IN_BATCH, (batch + 1) * SEEDS_IN_BATCH):
        try:
            job = play(seed, step_time=0.4)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error!r}") from error
        resumed += any(place.resume for agent in job.agents for _, place in agent.starts)
        lost += any("state is lost" in str(agent.outcome) for agent in job.agents)
    assert resumed >= 5 and lost < resumed, "the faults must bite"
