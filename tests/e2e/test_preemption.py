"""Signals that ask a job to save, or to save and go."""

import signal

import pytest

from support.jobs import Job
from support.programs import program
from support.signals import once_each, received

SAVER = program("signals/save_slowly_on_term.py")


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


@pytest.mark.parametrize("how", [[], ["--batch", "--signal=TERM"]], ids=["the job", "its script"])
def test_under_slurm_scancel_reaches_each_rank_once(slurm, how):
    job = slurm.submit("--nodes=2", "--wrap", f"exec dlaunch --nproc 2 {SAVER}")
    job.expect("ready", 4)
    slurm.ask("scancel", "--signal=USR2", job.id)
    job.expect("SIGUSR2", 3)
    slurm.ask("scancel", *how, job.id)
    job.wait()
    assert received(job.output) == once_each(4, "USR2"), job.output
    assert job.output.count("saved") == 3
