"""Signals that ask a job to save, or to save and go."""

import re
import signal
from collections import Counter

import pytest

from support.jobs import DLAUNCH, Job, write_script
from support.slurm import Slurm

# Rank 0 leaves at once on TERM. The others take longer to save than the grace after a failure.
SAVER = """
import os, signal, sys, time
rank, stop = int(os.environ["RANK"]), []
def note(signum, frame):
    os.write(1, f"rank{rank}:{signal.Signals(signum).name}\\n".encode())
    if signum == signal.SIGTERM:
        stop.append(signum)
for signum in [signal.SIGTERM] + [signal.SIGUSR1, signal.SIGUSR2] * (rank != 1):
    signal.signal(signum, note)
print("ready")
while not stop:
    time.sleep(0.02)
if rank == 0:
    sys.exit(1)
time.sleep(4)
print("saved")
"""


def received(output):
    return Counter(re.findall(r"rank(\d):SIG(\w+)", output))


def once_each(ranks, *user_signals):
    wanted = [(str(rank), name) for rank in range(ranks) if rank != 1 for name in user_signals]
    return Counter(wanted + [(str(rank), "TERM") for rank in range(ranks)])


def test_usr_signals_go_to_the_ranks_that_handle_them_and_end_nothing(tmp_path):
    with Job("--nproc", 3, write_script(tmp_path, SAVER)) as job:
        job.expect("ready", 3)
        for signum in (signal.SIGUSR1, signal.SIGUSR2):
            job.process.send_signal(signum)
            job.expect(signum.name, 2)
        job.process.terminate()
        assert job.wait() == 143
    assert received(job.stdout) == once_each(3, "USR1", "USR2")
    assert job.stdout.count("saved") == 2


def test_term_on_one_node_gives_every_rank_the_whole_grace(make_cluster, tmp_path):
    cluster = make_cluster(2)
    command = ["--nnodes", 2, "--nproc", 2, "--store", "tcp://node0:29400", write_script(tmp_path, SAVER)]
    jobs = [cluster.launch(host, *command) for host in cluster.hosts]
    for job in jobs:
        job.expect("ready", 2)
    jobs[1].process.terminate()
    assert [job.wait() for job in jobs] == [143, 143]
    output = "".join(job.stdout for job in jobs)
    assert received(output) == once_each(4)
    assert output.count("saved") == 3


@pytest.fixture
def submit(make_cluster, tmp_path):
    cluster = make_cluster(2)
    slurm = cluster.enter_context(Slurm(cluster))

    def submit(*options):
        command = " ".join([*DLAUNCH, "--nproc", "2", str(write_script(tmp_path, SAVER))])
        job = slurm.submit("--nodes=2", *options, "--wrap", f"exec {command}")
        job.expect("ready", 4)
        return slurm, job

    return submit


def test_under_slurm_scancel_reaches_each_rank_once(submit):
    slurm, job = submit()
    slurm.ask("scancel", "--signal=USR2", job.id)
    job.expect("SIGUSR2", 3)
    slurm.ask("scancel", job.id)
    job.wait()
    assert received(job.output) == once_each(4, "USR2"), job.output
    assert job.output.count("saved") == 3


@pytest.mark.timeout(200)
def test_under_slurm_the_warning_signal_and_the_time_limit_reach_each_rank_once(submit):
    slurm, job = submit("--time=2", "--signal=USR1@115")
    job.expect("SIGUSR1", 3, timeout=70)  # Slurm looks at the clock every 30 seconds
    slurm.ask("scontrol", "update", f"JobId={job.id}", "EndTime=now+2")
    job.wait()
    assert job.field("JobState") == "TIMEOUT"
    assert received(job.output) == once_each(4, "USR1"), job.output
    assert job.output.count("saved") == 3
