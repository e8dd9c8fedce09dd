"""The faults. Each checks that it fired, and says which verdict is right for it.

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
    rank = random.choice(ranks)
    job.may_blame(f"^rank {rank.number} on {rank.host} was killed by SIGKILL")
    os.kill(rank.pid, signal.SIGKILL)
    job.until(lambda: not alive(rank.pid), "the rank's death")
    job.await_verdict()
    return f"rank {rank.number}"


def freeze_rank(job, ranks, random):
    rank = random.choice(ranks)
    job.may_blame(f"no collective has advanced .*: rank {rank.number} on {rank.host} is stopped")
    os.kill(rank.pid, signal.SIGSTOP)
    job.until(lambda: psutil.Process(rank.pid).status() == psutil.STATUS_STOPPED, "the rank's freeze")
    job.await_verdict()
    job.until(lambda: not alive(rank.pid), "the frozen rank's end")
    return f"rank {rank.number}"


def cut_link(job, ranks, random):
    """Between two hosts that both still reach the store."""
    one, other = random.sample(job.mortal, 2)
    job.may_blame("no collective has advanced .* wait")
    job.cluster.cut(one, other)
    job.await_verdict()
    job.cluster.heal()
    return f"{one.name} and {other.name}"


def kill_agent(job, ranks, random):
    host, agent = _doom_node(job, random)
    agent.process.kill()
    assert agent.wait(DEADLINE) == -signal.SIGKILL, agent.stderr
    return _after_loss(job, ranks, host)


def cut_from_store(job, ranks, random):
    """Its ranks could go on training, so the node must stop them."""
    host, agent = _doom_node(job, random)
    job.cluster.cut(host, job.store_host)
    _await_giving_up(job, host, agent)
    return _after_loss(job, ranks, host)


def isolate_host(job, ranks, random):
    host, agent = _doom_node(job, random)
    job.cluster.isolate(host)
    _await_giving_up(job, host, agent)
    return _after_loss(job, ranks, host)


def drop_connections(job, ranks, random):
    """All of the store's, by a reset. No attempt may fail of it."""

    def peers(option=""):
        listing = job.store_host.sh(f"ss -Htn {option} state established sport = :{job.store_port}")
        return {line.split()[-1] for line in listing.splitlines()}

    def all_are_back():
        now = " ".join(peers())
        return all(host.address in now for host in job.agents)

    dropped = peers("--kill")
    assert dropped and not dropped & peers(), "ss --kill dropped nothing: it needs CONFIG_INET_DIAG_DESTROY"
    job.until(all_are_back, "a new connection from every node")
    return f"{len(dropped)} connections"


def _doom_node(job, random):
    host = random.choice([host for host in job.mortal if host in job.agents])
    job.may_blame(f"^node {host.name} was lost")
    return host, job.agents.pop(host)


def _await_giving_up(job, host, agent):
    eventually(lambda: agent.process.poll() is not None, DEADLINE, f"the end of {host.name}")
    assert agent.wait() == EXIT_LAUNCHER and f"{host.name} lost the store" in agent.stderr, agent.stderr


def _after_loss(job, ranks, host):
    job.await_clean(host)
    if ranks:
        job.await_verdict()
    job.cluster.heal()
    return host.name


LOSE_A_NODE = [kill_agent, cut_from_store, isolate_host]
NEED_NO_RANKS = [*LOSE_A_NODE, drop_connections]
ALL = [kill_rank, freeze_rank, cut_link, *NEED_NO_RANKS]
