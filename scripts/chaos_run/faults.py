"""The faults. Each fires and yields its target. Then it checks that it has fired, and awaits its verdict.

`ranks` is empty during a rendezvous. A fault then needs no verdict, but may get one: an attempt can begin
before the loss of a node is known.
"""

import os
import signal

import psutil
from victim import DEADLINE

from support.jobs import alive, eventually

EXIT_LAUNCHER = 125


def kill_rank(job, ranks, random):
    rank = _pick_rank(job, ranks, random)
    job.may_blame(f"^rank {rank.number} on {rank.host} was killed by SIGKILL")
    os.kill(rank.pid, signal.SIGKILL)
    yield f"rank {rank.number}"
    job.until(lambda: not alive(rank.pid), "the rank's death")
    job.await_verdict()


def freeze_rank(job, ranks, random):
    rank = _pick_rank(job, ranks, random)
    job.may_blame(f"no collective has advanced .*: rank {rank.number} on {rank.host} is stopped")
    os.kill(rank.pid, signal.SIGSTOP)
    yield f"rank {rank.number}"
    job.until(lambda: psutil.Process(rank.pid).status() == psutil.STATUS_STOPPED, "the rank's freeze")
    job.await_verdict()
    job.until(lambda: not alive(rank.pid), "the frozen rank's end")


def cut_link(job, ranks, random):
    """Between two hosts that both still reach the store."""
    one, other = random.sample(job.mortal, 2)
    job.may_blame("no collective has advanced .* wait")
    job.cluster.cut(one, other)
    yield f"{one.name} and {other.name}"
    job.await_verdict()
    job.cluster.heal()


def kill_agent(job, ranks, random):
    host, agent = _doom_node(job, random)
    agent.process.kill()
    yield host.name
    assert agent.wait(DEADLINE) == -signal.SIGKILL, agent.stderr
    _after_loss(job, ranks, host)


def cut_from_store(job, ranks, random):
    """Its ranks could go on training, so the node must stop them."""
    host, agent = _doom_node(job, random)
    job.cluster.cut(host, job.store_host)
    yield host.name
    _await_giving_up(job, host, agent)
    _after_loss(job, ranks, host)


def isolate_host(job, ranks, random):
    host, agent = _doom_node(job, random)
    job.cluster.isolate(host)
    yield host.name
    _await_giving_up(job, host, agent)
    _after_loss(job, ranks, host)


def drop_connections(job, ranks, random):
    """All of the store's, by a reset. No attempt may fail of it."""

    def all_are_back():
        now = " ".join(job.store_peers())
        return all(host.address in now for host in job.agents)

    dropped = job.store_peers("--kill")
    yield f"{len(dropped)} connections"
    assert dropped and not dropped & job.store_peers(), "ss --kill needs CONFIG_INET_DIAG_DESTROY"
    job.until(all_are_back, "a new connection from every node")


def _pick_rank(job, ranks, random):
    """An elastic job would go on without a host that is the cause twice running."""
    return random.choice([rank for rank in ranks if not job.is_elastic or rank.host != job.last_blamed()])


def _doom_node(job, random):
    """Until the next stable commit, another node has the only copy of what a lost one had."""
    host = job.last_lost = job.empty = job.last_lost or random.choice(job.mortal)
    job.may_blame(f"^node {host.name} was lost")
    return host, job.agents.pop(host)


def _await_giving_up(job, host, agent):
    def never_got_through():
        return "cannot reach the store" in agent.stderr and "job chaos" not in agent.stderr

    eventually(
        lambda: agent.process.poll() is not None or never_got_through(), DEADLINE, f"{host.name}'s end"
    )
    if agent.process.poll() is None:  # a replacement, which rightly waits for the store
        agent.process.kill()
        return
    assert agent.wait() == EXIT_LAUNCHER and f"{host.name} lost the store" in agent.stderr, agent.stderr


def _after_loss(job, ranks, host):
    job.await_clean(host)
    if ranks:
        job.await_verdict()
    job.cluster.heal()


LOSE_A_NODE = [kill_agent, cut_from_store, isolate_host]
NEED_NO_RANKS = [*LOSE_A_NODE, drop_connections]
ALL = [kill_rank, freeze_rank, cut_link, *NEED_NO_RANKS]
