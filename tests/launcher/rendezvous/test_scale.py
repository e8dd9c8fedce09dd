"""Large jobs: their pace, and how their work grows. Counted, never timed."""

import sys

import pytest

from dlaunch.launcher import codec
from dlaunch.launcher.commits.memory import holding_of, own_name, shared_names
from dlaunch.launcher.config.job import MAX_NODES
from dlaunch.launcher.rendezvous import pace
from dlaunch.launcher.rendezvous.commit_inventory import Inventory
from dlaunch.launcher.rendezvous.commit_messages import (
    NODES_PER_PAGE,
    Commit,
    CommitStatus,
    RanksByNode,
    Secured,
    sources_key,
)
from dlaunch.launcher.rendezvous.commit_tracker import CommitTracker
from dlaunch.launcher.rendezvous.messages import Node, RendezvousConfig, Status
from dlaunch.launcher.rendezvous.roster import Roster
from dlaunch.launcher.rendezvous.state import JobState, NodeSlot
from dlaunch.launcher.steps.ledger import Ledger, StepNews, Tally

from .simulation import Job
from .test_recovery import history


@pytest.fixture
def twelve_are_many(monkeypatch):
    """Their node timeout is 60 s."""
    monkeypatch.setattr(pace, "HEARTBEATS_PER_SECOND", 1)
    monkeypatch.setattr(pace, "_SMALL_JOB", 3)


@pytest.mark.parametrize("given", [1, 15, 600])
@pytest.mark.parametrize("nodes", [1, 200, 201, 3000, 3001, 12_500, MAX_NODES])
def test_heartbeats_stay_within_their_budget_and_only_then_is_the_timeout_changed(nodes, given):
    config = RendezvousConfig(nodes, nodes, node_timeout=given)
    used = pace.paced(config, nodes)
    assert nodes / used.heartbeat_interval <= pace.HEARTBEATS_PER_SECOND
    assert used.node_timeout >= max(given, 5 * used.heartbeat_interval)
    assert (used is config) == (nodes / config.heartbeat_interval <= pace.HEARTBEATS_PER_SECOND)


@pytest.mark.usefixtures("twelve_are_many")
@pytest.mark.parametrize("victim", [0, 1], ids=["leader", "other"])
def test_the_pace_follows_the_nodes_that_have_come_and_loses_only_the_dead(victim):
    """The simulation fails if a healthy node is given up."""
    job = Job(RendezvousConfig(2, MAX_NODES, 1, last_call=1), work=1000, delay=0.5, loss=0.05)
    agents = [job.join(), job.join()]
    job.run(30)
    assert [(history(agent)[0][0], agent.notices) for agent in agents] == [(2, [])] * 2
    agents += [job.join() for _ in range(10)]
    job.run(60)
    before = job.messages
    job.run(120)
    assert job.messages - before <= 2 * (120 + 12)
    for agent in agents:
        assert agent.notices[-1].startswith("--node-timeout is raised from 15s to 60s, so that the store")
    agents[victim].kill()
    job.run(45)
    assert history(agents[2])[-1][0] == 12
    job.run(60)
    assert {history(agent)[-1][::2] for agent in agents if agent.alive} == {(11, 1)}


@pytest.mark.usefixtures("twelve_are_many")
def test_a_timeout_that_the_size_cannot_keep_is_mentioned_before_any_other_node_has_come():
    job = Job(RendezvousConfig(12, 12, node_timeout=2))
    agent = job.join()
    job.run(1)
    assert [notice.partition(",")[0] for notice in agent.notices] == [
        "--node-timeout is raised from 2s to 60s"
    ]


def test_a_job_outlasts_the_failover_of_its_store_even_with_a_shorter_timeout():
    job = Job(RendezvousConfig(3, 3), work=100)
    agents = [job.join(failover_seconds=40) for _ in range(3)]
    job.after(5, job.freeze_store, 35)
    job.finish()
    for agent in agents:
        assert (agent.outcome.cause, agent.outcome.attempts) == (None, 1)
        assert [notice.partition(" of ")[0] for notice in agent.notices] == [
            "--node-timeout is raised from 15s to 40s, to outlast a failover"
        ]


def calls_in_dlaunch(work):
    """With each step of a generator, and each call of a builtin."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        calls += event in ("call", "c_call") and frame.f_globals["__name__"].startswith("dlaunch")

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def test_joining_committing_losing_a_node_and_restarting_grow_linearly():
    def costs(nodes):
        rules = RendezvousConfig(nodes - 1, nodes, 1, last_call=1, node_timeout=5)
        job = Job(rules, work=1000, step_time=3, exit_time=0)
        agents = [job.join(nproc=1) for _ in range(nodes)]
        job.after(4, agents[1].kill)
        calls = calls_in_dlaunch(lambda: job.run(11.5))
        assert history(agents[0]) == [(nodes, 0, 0), (nodes - 1, 0, 1)]
        assert agents[0].running.resume
        pages = [len(value) for key, value in job.registers.items() if b"commit-sources" in key]
        assert max(pages) < 40 * NODES_PER_PAGE
        return job.messages, job.bytes, calls

    for small, large in zip(costs(10), costs(80), strict=True):
        assert large < 1.15 * 8 * small


def test_a_nodes_work_for_a_commit_does_not_grow_with_the_job():
    def calls(nodes):
        commit, names = Commit(1, 1, "run", [[nodes, 2]]), [*map(own_name, range(4, 9)), *shared_names(2)]
        assert holding_of(commit, names, on_disk=False).node_ranks == [2, 3]
        return calls_in_dlaunch(lambda: holding_of(commit, names, on_disk=False))

    assert calls(10) == calls(MAX_NODES)


def test_ranks_by_node_agree_with_a_plain_list():
    nodes, plain = RanksByNode([[2, 3], [1, 1], [1, 2]]), [range(3), range(3, 6), range(6, 7), range(7, 9)]
    assert list(nodes) == plain
    assert [nodes[index] for index in range(-4, len(nodes))] == plain * 2
    assert [plain[node][local] for node, local in map(nodes.locate, range(nodes.world_size))] == [*range(9)]


@pytest.mark.parametrize("folders", [1, 2], ids=["shared by all", "shared by halves"])
def test_a_status_stays_small_with_a_large_commit_on_disk_and_that_is_still_found_whole(folders):
    commit, holdings = Commit(1, 1, "run", [[200, 1]]), []
    for node in range(200 if folders > 1 else 1):
        names = {*map(own_name, range(node % folders, 200, folders)), *shared_names(1)}
        holdings.append((f"n{node}:1", CommitStatus([holding_of(commit, names, on_disk=True)])))
    assert max(len(codec.dumps(status)) for _, status in holdings) < 600
    resume, pages = Inventory(holdings, []).resume()
    assert resume.commit == commit
    for node in range(200):
        sources = pages[sources_key(node)].own[node % NODES_PER_PAGE]
        assert {int(source[1:-2]) % folders for source in sources} == {node % folders}
    assert folders == 1 or Inventory(holdings[::2], []).resume() is None


@pytest.mark.parametrize(("nodes", "interval"), [(200, 3), (1000, 50)])
def test_automatic_commits_leave_a_large_jobs_coordinator_time(nodes, interval):
    slots = [NodeSlot(str(number), "host", 1, "127.0.0.1") for number in range(nodes)]
    state = JobState("run", 1, "a", {}, {}, attempt=0, slots=slots)
    tracker = CommitTracker(RendezvousConfig(nodes, nodes), state, Roster(), now=0)
    commits = CommitStatus(attempt=0, secured=Secured(Commit(1, 1, "run", state.layout), proposed_interval=3))
    steps = StepNews(Ledger(Tally(rate=10)))
    for slot in slots:
        tracker.hear(Status(Node(slot.id, "host", 1), running=True, commits=commits, steps=steps), now=0)
    assert (tracker.order().stable, tracker.order().interval) == (1, interval)
