"""A job that hangs says on whom it waits; one that does not is left alone."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from support import needs
from support.jobs import Job, eventually, run, write_script
from support.programs import line_of, program

WITHOUT_PTRACE = [sys.executable, program("stalls/without_ptrace.py")]


def scenario(library, *arguments):
    needs.package(library)
    return [program(f"stalls/with_{library}.py"), *arguments]


def in_load(text):
    return f"scenarios.py:{line_of('stalls/scenarios.py', text)} in load"


CHATTERING, HOLDING_GIL, FROZEN = map(in_load, ["still here", "PyDLL", "SIGSTOP"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "odd", "says"),
    [
        ("dlaunch", "chatter", f"running, at \\S*{CHATTERING}"),
        ("torch", "chatter", f"running, at \\S*{CHATTERING}"),
        ("mpi4py", "chatter", f"running, at \\S*{CHATTERING}"),
        ("paddle", "chatter", f"running, at \\S*{CHATTERING}"),
        ("torch", "hold-gil", f"holding the GIL, at \\S*{HOLDING_GIL}"),
        ("mpi4py", "freeze", f"stopped .*, at \\S*{FROZEN}"),
        ("mpi4py", "exit", "exiting, past the end of the script"),
        ("dlaunch", "vanish", r"gone \(exited with status 0\)"),
    ],
)
def test_a_stall_names_the_odd_rank_and_the_collective(tmp_path, library, odd, says):
    options = ["--nproc", 3, "--stall-timeout", 8 if library == "paddle" else 3]
    options += ["--report", tmp_path / "r.json"]
    job = run(*options, *scenario(library, "hang", odd), wrap=WITHOUT_PTRACE, expect=124)
    headline = job.stderr.partition("failed: ")[2].splitlines()[0]
    assert re.search(f"rank 1 on {os.uname().nodename} is {says}; ranks 0, 2 wait in barrier", headline)
    cause = json.loads((tmp_path / "r.json").read_text())["cause"]
    assert (cause["kind"], cause["rank"]) == ("stall", 1)


@pytest.mark.parametrize("ptrace", [True, False])
def test_by_default_a_stall_is_reported_once_and_a_frozen_rank_stays_as_it_was(ptrace):
    command = scenario("dlaunch", "hang", "freeze")
    with Job("--nproc", 2, "--stall-warn", 1, *command, wrap=[] if ptrace else WITHOUT_PTRACE) as job:
        job.expect("The job runs on")
        assert FROZEN in job.stderr
        frozen = psutil.Process(int(re.search(r"pid 1 (\d+)", job.stdout)[1]))
        eventually(lambda: frozen.status() == psutil.STATUS_STOPPED)
        frozen.send_signal(signal.SIGCONT)
        assert job.wait() == 0
    assert job.stderr.count("dlaunch: stall") == 1


@pytest.mark.slow
@pytest.mark.parametrize("library", ["dlaunch", "torch", "mpi4py"])
def test_a_silent_job_whose_collectives_advance_is_not_stalled(library):
    job = run("--nproc", 2, "--stall-warn", 2, *scenario(library, "advance"))
    assert "dlaunch: stall" not in job.stderr


@pytest.mark.slow
def test_a_job_at_a_debuggers_prompt_or_without_collectives_is_not_stalled():
    with Job(
        "--nproc", 2, "--stall-timeout", 1.5, *scenario("dlaunch", "debug"), stdin=subprocess.PIPE
    ) as job:
        job.expect("(Pdb)")
        with pytest.raises(subprocess.TimeoutExpired):
            job.process.wait(4)
        job.process.stdin.write(b"c\n")
        job.process.stdin.close()
        assert job.wait() == 0


@pytest.mark.slow
def test_a_rank_that_never_starts_mpi_is_named(tmp_path):
    source = "import os\nif os.environ['RANK'] != '1':\n    from mpi4py import MPI"
    job = run("--nproc", 2, "--stall-timeout", 2, write_script(tmp_path, source), expect=124)
    assert re.search("rank 1 on .* is gone .*; rank 0 waits in MPI_Init", job.stderr)


@pytest.mark.parametrize("source", ["from mpi4py import MPI", "import dlaunch\ndlaunch.init()"])
def test_ranks_that_cannot_connect_in_mpi_init_have_stalled(make_cluster, tmp_path, source):
    cluster = make_cluster(3)
    cluster.cut(*cluster.hosts[1:])
    options = ["--nnodes", 3, "--store", "tcp://node0:29400", "--nproc", 2, "--stall-timeout", 2]
    script, env = write_script(tmp_path, source), {"UCX_TLS": "tcp,self"}
    jobs = [cluster.launch(host, *options, script, env=env) for host in cluster.hosts]
    assert [job.wait() for job in jobs] == [124] * 3
    assert "waiting in MPI_Init" in jobs[0].stderr


def test_a_stall_across_hosts_is_shown_on_every_node(make_cluster):
    cluster = make_cluster(3)
    options = ["--nnodes", 3, "--store", "tcp://node0:29400", "--stall-warn", 2, "--stall-timeout", 4]
    jobs = [cluster.launch(host, *options, *scenario("dlaunch", "hang", "chatter")) for host in cluster.hosts]
    assert [job.wait() for job in jobs] == [124] * 3
    for job in jobs:
        assert job.stderr.count("dlaunch: stall") == 1
        assert job.stderr.count("rank 1 on node1 is running") == 2
        assert "ranks 0, 2 on node0, node2: waiting in barrier" in job.stderr
