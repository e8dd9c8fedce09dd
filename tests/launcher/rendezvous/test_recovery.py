"""Failures, stops, losses and changes of size, one at a time."""

import itertools
import signal

import pytest

from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.failure.root_cause import FailureLog, find_cause
from dlaunch.launcher.rendezvous import wire
from dlaunch.launcher.rendezvous.coordinator import Coordinator
from dlaunch.launcher.rendezvous.messages import Halt, Node, RendezvousConfig, Status

from .simulation import Job

NODE_TIMEOUT = RendezvousConfig().node_timeout


def running_job(nodes, least=None, most=None, work=60, **rules):
    """Node 0 leads."""
    job = Job(RendezvousConfig(least or nodes, most or nodes, last_call=1, **rules), work=work)
    for _ in range(nodes):
        job.join()
    job.run(5)
    assert all(agent.running for agent in job.agents)
    return job, job.agents


def history(agent):
    return [(place.nnodes, place.node_rank, place.restarts) for _, place in agent.starts]


def test_a_failure_ends_every_node_at_once_with_one_status():
    job, agents = running_job(3)
    agents[1].fail(code=9)
    job.finish(0.5)
    assert {(agent.outcome.exit_code, agent.outcome.cause.host) for agent in agents} == {(9, "n1")}


def test_the_cause_is_the_first_real_failure_not_the_first_exit():
    job, agents = running_job(2)
    agents[0].fail(code=1, blame="victim")
    job.after(2, agents[1].fail, 9)
    job.finish()
    assert {(agent.outcome.cause.rank, agent.outcome.victims) for agent in agents} == {(2, "rank 0")}


def test_a_lost_node_is_to_blame_for_what_failed_after_its_last_word():
    job, agents = running_job(3)
    agents[2].kill()
    job.after(0.01, agents[1].fail, 139)
    job.finish()
    assert {(agent.outcome.cause.kind, agent.outcome.cause.host) for agent in agents[:2]} == {
        ("node-lost", "n2")
    }


def test_a_status_that_arrives_after_its_node_was_lost_does_not_bring_it_back():
    rules, nodes = RendezvousConfig(1, 2, 5, last_call=1), [Node(f"id{n}", f"n{n}", 1) for n in range(2)]
    coordinator = Coordinator(rules, nodes[0], 1, "run", None, 0)
    state, sizes = coordinator.state, {}
    for now in range(6 * int(NODE_TIMEOUT)):
        running = state.phase == "run"
        coordinator.receive(Status(nodes[0], run="run", attempt=state.attempt, running=running), now)
        if now in (0, 3 * NODE_TIMEOUT):  # its kernel sends it again when the link is back
            coordinator.receive(Status(nodes[1]), now)
        coordinator.step(now)
        sizes[state.attempt] = len(state.slots)
    assert (list(sizes.values()), state.restarts) == ([2, 1], 1)


@pytest.mark.parametrize(("first", "cause"), [(signal.SIGSEGV, 1), (signal.SIGFPE, 0)])
def test_a_killed_rank_is_to_blame_for_a_crash_that_was_heard_of_sooner(first, cause):
    evidence = FailureLog({}, 0)
    for rank, signum in enumerate([first, signal.SIGKILL]):
        evidence.add(f"n{rank}", Failure("signal", "was killed", 128 + signum, rank=rank), when=rank)
    assert find_cause(evidence.in_order()).rank == cause


def test_a_node_that_is_cut_off_does_not_blame_a_failure_that_the_job_got_over():
    job, agents = running_job(3, max_restarts=5)
    agents[2].kill()
    agents[1].fail()
    job.run(NODE_TIMEOUT + 2)
    agents[1].cut(10 * NODE_TIMEOUT)
    job.run(2 * NODE_TIMEOUT)
    assert agents[1].outcome.cause.kind == "store-lost"


def test_a_stop_gives_every_node_the_signal_and_the_whole_grace():
    job, agents = running_job(3, max_restarts=5)
    agents[2].stop(signal.SIGTERM)
    job.finish(0.5)
    for agent in agents:
        assert (agent.halts, agent.outcome.exit_code) == ([Halt(signal.SIGTERM, job.rules.grace)], 143)


def test_the_budget_is_one_for_the_job_and_ranks_keep_their_numbers():
    job, agents = running_job(3, max_restarts=2)
    for agent in agents:
        agent.fail()
        job.run(5)
    job.finish(0)
    for place, agent in enumerate(agents):
        assert history(agent) == [(3, place, 0), (3, place, 1), (3, place, 2)]
        assert (agent.outcome.exit_code, agent.outcome.attempts) == (7, 3)
    assert len({place.key_prefix for _, place in agents[0].starts}) == 3
    assert len({tuple(place.master_ports) for _, place in agents[0].starts}) == 3


def test_a_failure_that_must_recur_is_not_retried():
    job, agents = running_job(2, max_restarts=5)
    agents[1].fail(retry=False)
    job.finish()
    assert {agent.outcome.attempts for agent in agents} == {1}


def test_a_job_that_fails_at_once_again_and_again_backs_off():
    job, (agent,) = running_job(1, max_restarts=6)
    while agent.active:
        agent.fail()
        job.run(0.2)
    gaps = [later - earlier for (earlier, _), (later, _) in itertools.pairwise(agent.starts[1:])]
    assert gaps[0] < 0.5 and gaps[-1] > 4 and gaps == sorted(gaps)


@pytest.mark.parametrize("victim", [0, 1], ids=["leader", "other"])
def test_a_lost_node_spends_the_budget_and_a_spare_takes_its_seat(victim):
    job, agents = running_job(3, least=2, max_restarts=1)
    spare = job.join("a-spare")
    job.run(3)
    assert "stands by" in spare.waits[-1]
    agents[victim].kill()
    job.finish()
    assert history(spare) == [(3, victim, 1)]
    assert history(agents[2]) == [(3, 2, 0), (3, 2, 1)]
    assert spare.starts[0][0] < 8 + NODE_TIMEOUT + 2
    assert {agent.outcome.exit_code for agent in agents if agent.alive} == {0}


@pytest.mark.parametrize("victim", [0, 1], ids=["leader", "other"])
def test_without_budget_a_lost_node_ends_the_job_and_is_named(victim):
    job, agents = running_job(3)
    agents[victim].kill()
    job.finish(NODE_TIMEOUT + 1)
    causes = {(agent.outcome.cause.kind, agent.outcome.cause.host) for agent in agents if agent.alive}
    assert causes == {("node-lost", f"n{victim}")}


def test_growth_spends_no_budget():
    job, agents = running_job(2, most=3)
    job.join("a-newcomer")
    job.finish()
    assert [history(agent) for agent in agents] == [
        [(2, 0, 0), (3, 0, 0)],
        [(2, 1, 0), (3, 1, 0)],
        [(3, 2, 0)],
    ]


@pytest.mark.parametrize("victim", [0, 1], ids=["leader", "other"])
def test_preemption_removes_only_that_node_at_once_and_spends_no_budget(victim):
    job, agents = running_job(3, least=2)
    agents[victim].stop(signal.SIGTERM)
    job.run(2)
    assert history(agents[2]) == [(3, 2, 0), (2, victim, 0)]  # the last node fills the gap
    job.finish()
    assert [agent.outcome.exit_code for agent in agents] == [143 * (n == victim) for n in range(3)]


def test_preempting_the_stores_host_ends_the_job_and_names_the_remedy():
    job = Job(RendezvousConfig(1, 2))
    host, other = job.join(serves_store=True), job.join()
    job.after(2, host.stop, signal.SIGTERM)
    job.finish(3)
    assert "Redis" in other.outcome.cause.hint


@pytest.mark.parametrize("victim", [0, 1], ids=["leader", "other"])
def test_a_node_that_is_cut_off_stops_its_ranks_before_the_rest_go_on(victim):
    job, agents = running_job(3, least=2, max_restarts=1)
    agents[victim].cut(1000)
    job.finish()
    assert agents[victim].outcome.cause.kind == "store-lost"
    assert agents[victim].finished_at < agents[2].starts[1][0]


def test_ranks_that_were_stopped_for_want_of_the_store_are_no_success():
    job, agents = running_job(2)
    job.exit_time = 3
    agents[0].freeze(NODE_TIMEOUT)  # so the leader holds no silence against the other
    agents[1].cut(NODE_TIMEOUT + 0.5)
    while not agents[1].halts:
        job.run(0.01)
    agents[1].cut_until = job.now
    job.finish()
    assert (agents[0].outcome.cause.kind, agents[0].outcome.cause.host) == ("node-lost", "n1")


def test_a_pause_of_the_whole_job_loses_nobody():
    job, agents = running_job(3)
    for agent in agents:
        agent.freeze(100)
    job.finish()
    assert {(agent.outcome.cause, agent.outcome.attempts) for agent in agents} == {(None, 1)}


def test_an_outcome_reaches_all_though_the_leader_dies_before_telling_it():
    job, agents = running_job(4)
    agents[0].fatal_commit = b'"phase":"done"'
    agents[1].fail(code=9)
    job.run(1)
    agents[3].freeze(30)
    job.finish()
    assert not agents[0].alive
    assert [agent.outcome.exit_code for agent in agents[1:]] == [9, 9, 9]


def test_a_rerun_after_a_killed_job_inherits_nothing():
    job, agents = running_job(2, max_restarts=1)
    agents[0].fail()
    job.run(1)
    for agent in agents:
        agent.kill()
    rerun = [job.join(settings={"--device": "other"}) for _ in range(2)]
    job.run(5)
    assert [(agent.running.attempt, agent.running.restarts) for agent in rerun] == [(0, 0), (0, 0)]
    assert rerun[0].running.run != agents[0].starts[0][1].run


def test_a_node_back_from_a_short_outage_does_not_depose_the_leader():
    job, agents = running_job(2)
    agents[0].freeze(2)  # the last statuses before the cut go unanswered
    job.run(1.9)
    agents[1].cut(NODE_TIMEOUT - 1.5)
    job.finish()
    assert job.leader() is agents[0]
    assert {agent.outcome.cause for agent in agents} == {None}


def test_a_successor_does_not_wait_for_a_node_that_has_left():
    job, agents = running_job(2, most=3)
    agents[0].stop(signal.SIGTERM)
    job.after(1, job.join)
    job.run(4)
    assert history(agents[1]) == [(2, 1, 0), (2, 1, 0)]


def test_a_deposed_leader_cannot_begin_an_attempt():
    job = Job(RendezvousConfig(2, 2))
    old = job.join()
    job.run(0.1)
    new = job.join()
    new.usurp()
    new.leadership.turn()
    job.deliver(old.leadership.box, wire.encode(new.node, new.member.status))
    assert old.leadership.over
    job.finish()
    assert [place.key_prefix[-3:] for agent in job.agents for _, place in agent.starts] == ["0.2", "0.2"]


def test_a_late_status_does_not_undo_a_newer_one():
    first, second = Node("a", "a", 1), Node("b", "b", 1)
    coordinator = Coordinator(RendezvousConfig(2, 2), first, 1, "run", None, 0)
    for node, ports, serial in [(first, [4, 5, 6], 2), (first, [1, 2, 3], 1), (second, [7, 8, 9], 0)]:
        coordinator.receive(Status(node, ports=ports, serial=serial), 0)
    assert coordinator.step(0).orders["b"].assignment.master_ports == [4, 5]
