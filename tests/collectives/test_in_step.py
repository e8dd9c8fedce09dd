"""A call that is refused or interrupted on one rank never gives any rank a wrong number."""

from pathlib import Path

import pytest

from support import open_mpi
from support.hosts import ONLY_TCP
from support.jobs import run

PROGRAMS = Path(__file__).parent / "programs"
RANDOM, KNOWN = PROGRAMS / "random_calls.py", PROGRAMS / "known_faults.py"


def on_hosts(cluster, ranks_by_host, *program):
    jobs = cluster.launch_job(ranks_by_host, *program, env=ONLY_TCP)
    assert [job.wait() for job in jobs] == [0] * len(jobs), "".join(job.output for job in jobs)
    return "".join(job.stdout for job in jobs)


@pytest.mark.slow
def test_known_faults_on_one_host():
    assert run("--nproc", 2, KNOWN).stdout.count("in step True") == 2


@pytest.mark.parametrize("engine", ["two-level", "mpi"])
def test_known_faults_between_hosts(make_cluster, engine):
    assert on_hosts(make_cluster(2), [1, 1], KNOWN, engine).count("in step False") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "seed", "options"), [(1, 1, []), (3, 2, []), (3, 3, ["--check-collectives"])]
)
def test_random_calls_on_one_host_give_the_oracles_value_or_raise(ranks, seed, options):
    assert run("--nproc", ranks, *options, RANDOM, seed, 500).stdout.count("as the oracle says") == ranks


@pytest.mark.parametrize(("ranks", "engine"), [([2, 1, 2], "two-level"), ([2, 1], "mpi")])
def test_random_calls_between_hosts_give_the_oracles_value_or_raise(make_cluster, ranks, engine):
    output = on_hosts(make_cluster(len(ranks)), ranks, RANDOM, 4, 500, engine)
    assert output.count("as the oracle says") == sum(ranks)


def test_random_calls_on_open_mpi_give_the_oracles_value_or_raise():
    assert open_mpi.launch(3, RANDOM, 5, 300, "mpi").stdout.count("as the oracle says") == 3
