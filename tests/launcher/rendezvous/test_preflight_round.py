"""Who is checked when, and who is seated, under --preflight."""

import signal

import pytest

from dlaunch.launcher.rendezvous.messages import RendezvousConfig

from .simulation import Job


def gather(nodes, least, most, ill=(), **settings):
    job = Job(RendezvousConfig(least, most, preflight=True, **settings), work=100)
    agents = [job.join() for _ in range(nodes)]
    for number in ill:
        agents[number].healthy = False
    return job, agents


def exit_codes(job):
    job.finish(2000)
    return {agent.outcome.exit_code for agent in job.agents if agent.alive}


def test_no_rank_starts_until_the_slowest_node_has_passed():
    job, (quick, slow) = gather(2, 2, 2)
    slow.check_time = 20  # beyond the node timeout
    assert exit_codes(job) == {0}
    assert quick.starts[0][0] > 20
    assert len(quick.checks) == len(slow.checks) == 1


def test_a_slow_spare_holds_nobody_up():
    job, (first, _, spare) = gather(3, 2, 2)
    spare.check_time = 20
    job.run(2)
    assert first.starts


def test_a_spare_takes_the_seat_and_the_bad_node_still_coordinates():
    job, (bad, good, spare) = gather(3, 2, 2, ill=[0])
    assert exit_codes(job) == {0}
    assert job.leader() is bad
    assert not bad.starts
    assert [(place.attempt, place.restarts) for _, place in good.starts + spare.starts] == [(0, 0)] * 2
    assert good.notes == bad.notices[:1]
    assert "n0 is ill\n  Mend it." in good.notes[0]


def test_a_spare_is_checked_again_before_it_is_seated():
    job, (first, second) = gather(2, 2, 2, max_restarts=1)
    job.run(2)
    went_bad, sound = job.join(), job.join()
    job.run(50)
    assert went_bad.passed_at
    went_bad.healthy = False
    second.kill()
    assert exit_codes(job) == {0}
    assert (len(first.starts), len(went_bad.starts), len(sound.starts)) == (2, 0, 1)


def test_a_mended_node_returns_at_the_next_attempt_and_not_before():
    job, (first, _, bad) = gather(3, 2, 3, ill=[2], max_restarts=1)
    job.run(20)
    bad.healthy = True
    job.run(20)
    first.fail()
    assert exit_codes(job) == {0}
    assert [place.nnodes for _, place in first.starts] == [2, 3]


@pytest.mark.parametrize(("healthy", "sizes"), [(True, [2, 3]), (False, [2])])
def test_only_a_sound_newcomer_interrupts_a_running_job(healthy, sizes):
    job, (first, _) = gather(2, 2, 3)
    job.run(20)
    job.join().healthy = healthy
    assert exit_codes(job) == {0}
    assert [place.nnodes for _, place in first.starts] == sizes


@pytest.mark.parametrize(("started", "wait"), [(3, 0), (0, 5), (4, 15)])
def test_the_job_waits_for_a_spare_only_as_long_as_one_may_come(started, wait):
    job, agents = gather(3, 3, 3, ill=[1, 2], started_nodes=started)
    assert exit_codes(job) == {125}
    for agent in agents:
        cause = agent.outcome.cause
        assert (cause.kind, cause.host, agent.starts) == ("startup", "n1", [])
        assert cause.detail == "n2 is ill\n1 node passed, and the job needs 3"
        assert wait < agent.finished_at < wait + 1


def test_passes_are_renewed_after_a_long_wait_for_a_spare():
    job, (good, _) = gather(2, 2, 2, ill=[1], last_call=1000)
    job.run(500)
    job.join()
    job.run(10)
    assert good.checks[-1] > 500 - 3 * job.rules.preflight_timeout
    assert good.starts


def test_a_stop_does_not_wait_for_the_checks():
    job, agents = gather(2, 2, 2)
    agents[1].check_time = 25
    job.run(2)
    agents[0].stop(signal.SIGINT)
    assert exit_codes(job) == {130}
    assert max(agent.finished_at for agent in agents) < 3
