"""The stall watch judges by what a rank really calls."""

import os
import re
import subprocess

import pytest

from support import needs
from support.jobs import Job, eventually, run
from support.programs import line_of, program

pytestmark = pytest.mark.slow


def block_of(report, rank):
    """What the stall report says of one rank."""
    return re.search(rf"^ *rank {rank} on \S+: (.*(\n {{6,}}.*)*)", report, re.MULTILINE)[1]


def stall_report(nproc, *command):
    """The one in which rank 0 sleeps. On a busy machine, a rank's imports may draw another before it."""

    def last_report():
        report = job.stderr.rpartition("dlaunch: stall")[2]
        return "time.sleep" in report and "The job runs on" in report and report

    with Job("--nproc", nproc, "--stall-warn", 4, *command) as job:
        return eventually(last_report, 90, lambda: job.output)


def test_what_only_reads_like_a_collective_is_no_stall():
    needs.package("torch")
    job = run("--nproc", 8, "--stall-warn", 2, program("stalls/lookalikes.py"), 6)
    assert "dlaunch: stall" not in job.stderr.partition("all have started")[2]


def test_a_wait_in_mpi_is_found_however_it_is_spelled():
    report = stall_report(8, program("stalls/mpi_waits.py"))
    calls = {
        "Barrier": "meet()",
        "bcast": "].bcast",
        "recv": "().recv",
        "wait": "each.wait",
        "Recv": "take(*",
        "Probe": ".Probe(",
    }
    for rank, (call, text) in enumerate([*calls.items(), ("all_reduce", "started.wait")], 1):
        line = line_of("stalls/mpi_waits.py", text)
        assert re.match(rf"waiting in {call}\b.*(:|line ){line}\b", block_of(report, rank), re.DOTALL), report
    assert f"mpi_waits.py:{line_of('stalls/mpi_waits.py', 'async_op')}" in block_of(report, 7)


@pytest.mark.parametrize("backend", ["gloo", "dlaunch"])
def test_ranks_in_different_calls_of_torchs_show_each_call_and_line(backend):
    needs.package("torch")
    report = stall_report(5, program("stalls/torch_waits.py"), backend)
    calls = {
        "broadcast": "share(",
        "all_reduce": "work.wait",
        "the gradient": "backward",
        "(wait|recv)": "irecv",
    }
    for rank, (call, text) in enumerate(calls.items(), 1):
        line = line_of("stalls/torch_waits.py", text)
        assert re.match(rf"waiting in {call}\b.*(:|line ){line}\b", block_of(report, rank), re.DOTALL), report
    assert f"torch_waits.py:{line_of('stalls/torch_waits.py', 'async_op')}" in block_of(report, 2)


def test_a_rank_that_our_own_output_holds_up_is_no_stall_on_any_node(make_cluster, tmp_path):
    cluster, began = make_cluster(2), tmp_path / "began"
    options = ["--nnodes", 2, "--store", "tcp://node0:29400", "--stall-timeout", 3]
    command = [program("stalls/flood.py"), began]
    reading, writing = os.pipe()
    first = cluster.launch(cluster.hosts[0], *options, "--node-rank", 0, *command)
    second = cluster.launch(cluster.hosts[1], *options, "--node-rank", 1, *command, stdout=writing)
    os.close(writing)
    with open(reading, "rb") as output:
        eventually(began.exists)
        with pytest.raises(subprocess.TimeoutExpired):
            first.process.wait(6)
        assert output.read().count(b"\n") == 8000
    assert (first.wait(), second.wait()) == (0, 0), first.output
