"""Signals that ask a job to save, or to save and go."""

import re
import signal
from collections import Counter

import pytest

from support.jobs import DLAUNCH, Job
from support.programs import program

SAVER = program("signals/save_slowly_on_term.py")


def received(output):
    return Counter(re.findall(r"rank(\d):SIG(\w+)", output))


def once_each(ranks, *user_signals):
    wanted = [(str(rank), name) for rank in range(ranks) if rank != 1 for name in user_signals]
    return Counter(wanted + [(str(rank), "TERM") for rank in range(ranks)])


def test_usr_signals_go_to_the_ranks_that_handle_them_and_end_nothing():
    with Job("--nproc", 3, SAVER) as job:
        job.expect("ready", 3)
        for signum in (signal.SIGUSR1, signal.SIGUSR2):
            job.process.send_signal(signum)
            job.expect(signum.name, 2)
        job.process.terminate()
        assert job.wait() == 143
    assert received(job.stdout) == once_each(3, "USR1", "USR2")
    assert job.stdout.count("saved") == 2


def test_term_on_one_node_gives_every_rank_the_whole_grace(make_cluster):
    cluster = make_cluster(2)
    command = ["--nnodes", 2, "--nproc", 2, "--store", "tcp://node0:29400", SAVER]
    jobs = [cluster.launch(host, *command) for host in cluster.hosts]
    for job in jobs:
        job.expect("ready", 2)
    jobs[1].process.terminate()
    assert [job.wait() for job in jobs] == [143, 143]
    output = "".join(job.stdout for job in jobs)
    assert received(output) == once_each(4)
    assert output.count("saved") == 3


def submit(slurm, *options):
    command = " ".join([*DLAUNCH, "--nproc", "2", str(SAVER)])
    job = slurm.submit("--nodes=2", *options, "--wrap", f"exec {command}")
    job.expect("ready", 4)
    return job


def test_under_slurm_scancel_reaches_each_rank_once(slurm):
    job = submit(slurm)
    slurm.ask("scancel", "--signal=USR2", job.id)
    job.expect("SIGUSR2", 3)
    slurm.ask("scancel", job.id)
    job.wait()
    assert received(job.output) == once_each(4, "USR2"), job.output
    assert job.output.count("saved") == 3


@pytest.mark.timeout(200)
def test_under_slurm_the_warning_signal_and_the_time_limit_reach_each_rank_once(slurm):
    job = submit(slurm, "--time=2", "--signal=USR1@115")
    job.expect("SIGUSR1", 3, timeout=70)  # Slurm looks at the clock every 30 seconds
    slurm.ask("scontrol", "update", f"JobId={job.id}", "EndTime=now+2")
    job.wait()
    assert job.field("JobState") == "TIMEOUT"
    assert received(job.output) == once_each(4, "USR1"), job.output
    assert job.output.count("saved") == 3
