"""The roll call, conflicts, warnings, seating, and how traffic grows."""

import dataclasses
import json

import pytest

from dlaunch.launcher.errors import EXIT_TIMEOUT, EXIT_USAGE
from dlaunch.launcher.rendezvous import wire
from dlaunch.launcher.rendezvous.messages import (
    PROTOCOL,
    LeaderRecord,
    Order,
    RendezvousConfig,
    Status,
    VersionMismatch,
)

from .simulation import Job


def hosts_in_order(job):
    members = job.attempts[max(job.attempts)]
    return [members[place][0].node.host for place in sorted(members)]


def test_the_roll_call_says_who_is_here_and_how_many_are_missing():
    job = Job(RendezvousConfig(4, 4))
    agents = [job.join("n10"), job.join("n2")]
    job.run(2)
    assert {agent.waits[-1] for agent in agents} == {"2 of 4 nodes here (n2, n10); 2 missing"}


def test_the_roll_call_and_the_deadline_name_the_missing_where_known():
    job = Job(RendezvousConfig(3, 3, join_timeout=20, expected_hosts=["a", "b"]))
    agent = job.join("a", rank=0)
    job.finish()
    assert agent.waits[-1] == "1 of 3 nodes here (a); 2 missing: b (node rank 1), node rank 2"
    assert agent.outcome.cause.message == f"gave up waiting after 20s: {agent.waits[-1]}"
    assert (agent.outcome.exit_code, round(agent.finished_at)) == (EXIT_TIMEOUT, 20)


def test_a_node_that_dies_while_waiting_leaves_the_roll_call():
    job = Job(RendezvousConfig(3, 3))
    first, second = job.join(), job.join()
    job.after(2, second.kill)
    job.run(20)
    assert first.waits[-1] == "1 of 3 nodes here (n0); 2 missing"


@pytest.mark.parametrize("name", ["--nnodes", "FLAGS_dynamic_static_unified_comm"])
def test_a_conflict_ends_every_node_and_names_the_field_and_the_nodes(name):
    job = Job(RendezvousConfig(3, 3))
    job.join("a", settings={name: "x"})
    job.after(0.1, lambda: job.join("b", settings={name: "y"}))
    job.after(1, lambda: job.join("late", settings={name: "x"}))
    job.finish(5)
    endings = {(agent.outcome.exit_code, agent.outcome.cause.message) for agent in job.agents}
    assert endings == {(EXIT_USAGE, f"nodes disagree on {name}: a has x, b has y")}


def test_a_rank_claimed_twice_is_a_conflict():
    job = Job(RendezvousConfig(2, 2))
    job.join("a", rank=1)
    job.after(0.1, lambda: job.join("b", rank=1))
    job.finish(5)
    assert {a.outcome.cause.message for a in job.agents} == {"--node-rank 1 is claimed by both a and b"}


def test_a_restarted_node_may_claim_its_rank_again():
    job = Job(RendezvousConfig(2, 2))
    job.join("a", rank=0).cut(3)
    job.after(1, job.join("b", rank=1).kill)
    job.after(2, lambda: job.join("b", rank=1))
    job.finish()
    assert [agent.outcome.exit_code for agent in job.agents if agent.alive] == [0, 0]


def test_another_protocol_version_is_a_conflict_on_both_sides():
    job = Job(RendezvousConfig(2, 2))
    agent = job.join("a")
    job.run(1)
    envelope = {"protocol": PROTOCOL + 1, "sender": "other", "host": "b", "body": "unreadable"}
    job.deliver(wire.statuses_box(LeaderRecord(1, agent.node.id)), json.dumps(envelope).encode())
    job.finish(5)
    assert f"protocol version: a has {PROTOCOL}, b has {PROTOCOL + 1}" in agent.outcome.cause.message
    assert wire.decode(Order, job.boxes[wire.orders_box("other")][0]).outcome == agent.outcome
    assert wire.decode(Order, json.dumps(envelope).encode()) == VersionMismatch(PROTOCOL + 1, "other", "b")


@pytest.mark.parametrize(
    "body", [None, 1, [], {}, {"node": "a"}, {"node": {"id": 1, "host": "", "nproc": 1}}]
)
def test_a_malformed_message_is_passed_over(body):
    assert wire.decode(Status, json.dumps({"protocol": PROTOCOL, "body": body}).encode()) is None
    assert wire.decode(Status, json.dumps(body).encode()) is None


def test_a_misfit_does_not_end_a_job_that_runs():
    job = Job(RendezvousConfig(1, 2, last_call=1))
    first = job.join(settings={"--device": "cpu"})
    job.run(3)
    misfit = job.join(settings={"--device": "gpu"})
    job.finish()
    assert (first.outcome.exit_code, len(first.starts), misfit.outcome.exit_code) == (0, 1, EXIT_USAGE)


def test_different_versions_are_a_warning():
    job = Job(RendezvousConfig(3, 3))
    for host, version in [("a", "2.1"), ("b", "2.2"), ("c", "2.1")]:
        job.join(host, versions={"torch": version, "Python": "3.12"})
    job.finish()
    for agent in job.agents:
        assert agent.notes == ["warning: torch differs between nodes: 2.1 on a, c; 2.2 on b"]
        assert agent.outcome.cause is None


@pytest.mark.parametrize("seed", range(5))
def test_node_ranks_go_by_claim_then_to_the_stores_host_then_by_name(seed):
    job = Job(RendezvousConfig(4, 4), seed)
    for host, details in {"n10": {}, "n9": {}, "z": {"serves_store": True}, "y": {"rank": 1}}.items():
        job.after(job.random.random(), lambda host=host, details=details: job.join(host, **details))
    job.finish()
    assert hosts_in_order(job) == ["z", "y", "n9", "n10"]


def test_nodes_may_differ_in_their_number_of_ranks():
    job = Job(RendezvousConfig(3, 3))
    agents = [job.join(nproc=nproc) for nproc in (2, 1, 4)]
    job.finish()
    assert [(a.starts[0][1].first_rank, a.starts[0][1].world_size) for a in agents] == [
        (0, 7),
        (2, 7),
        (3, 7),
    ]


def test_a_deposed_leader_sends_its_nodes_to_the_successor():
    job = Job(RendezvousConfig(4, 4))
    leader = job.join()
    job.join()
    job.run(2)
    leader.freeze(4)
    job.join()
    job.after(6, job.join)
    job.run(7)
    assert job.leader() is not leader
    assert len(hosts_in_order(job)) == 4


def test_traffic_grows_linearly_with_nodes():
    def traffic(nodes):
        job = Job(
            dataclasses.replace(RendezvousConfig(nodes, nodes), node_timeout=5), work=2
        )  # one beat at any size
        for _ in range(nodes):
            job.after(job.random.uniform(0, 2), job.join)
        job.finish()
        assert all(agent.outcome.cause is None for agent in job.agents)
        return job.messages, job.bytes

    for small, large in zip(traffic(50), traffic(500), strict=True):
        assert large < 11 * small
