"""After a failure, ranks at work get the whole grace, and blocked ones hold nothing up."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import needs
from support.jobs import run
from support.programs import program

pytestmark = pytest.mark.slow

SAVER, BLOCKER = program("grace/save_in_many_ways.py"), program("grace/block_with_a_handler.py")
ENDLESS = ["--grace", "1h"]
SHELL = ["sh", "-c", f'{sys.executable} "$@"; exit $?', "sh"]


@pytest.mark.parametrize(
    ("wrapper", "ways"),
    [
        ([], ["atexit", "handler", "deaf-handler", "flag", "finally", "thread"]),
        (SHELL, ["fail", "handler", "deaf-handler", "flag"]),
    ],
    ids=["python", "shell"],
)
def test_every_way_of_saving_gets_its_time(tmp_path, wrapper, ways):
    job = run(*ENDLESS, "--nproc", len(ways), *wrapper, SAVER, *ways, expect=1, cwd=tmp_path)
    assert set(re.findall(r"saved: (\S+)", job.stdout)) == set(ways) - {"fail"}
    assert "cut short" not in job.stderr and "killing" not in job.stderr


def test_the_verdict_names_only_those_that_were_at_work(tmp_path):
    ways = ["fail", "endless", "ignore"]
    job = run("--grace", 5, "--report", "report", "--nproc", 3, SAVER, *ways, expect=1, cwd=tmp_path)
    assert "waiting up to --grace 5s for rank 1," in job.stderr
    assert "cut short by SIGKILL: rank 1," in job.stderr
    assert "killing rank 2: ignoring the signal" in job.stderr
    assert json.loads((tmp_path / "report").read_text())["cut_short"] == "rank 1"


@pytest.mark.parametrize("library", ["dlaunch", "mpi4py"])
@pytest.mark.parametrize("wrapper", [[], SHELL], ids=["python", "shell"])
def test_ranks_that_are_blocked_do_not_get_the_grace(wrapper, library):
    # A shell tells only of the exit, which MPI_Finalize would hold up.
    killed = ["killed"] if wrapper else []
    job = run(*ENDLESS, "--nproc", 2, *wrapper, BLOCKER, library, *killed, expect=137 if killed else 3)
    assert "killing rank 1: blocked in" in job.stderr and "cut short" not in job.stderr


def test_the_cause_is_not_left_to_wait_in_mpi_finalize(tmp_path):
    job = run(*ENDLESS, "--nproc", 2, program("grace/outlast_the_cause.py"), expect=1, cwd=tmp_path)
    assert "[1] saved" in job.stdout and "killing" not in job.stderr
    assert (tmp_path / "unclosed").read_text() == "flushed"


def test_a_c_program_saves_while_its_peers_are_blocked(tmp_path):
    needs.program("cc")
    compiler = Path(sys.executable).with_name("mpicc")
    subprocess.run([compiler, program("grace/save_or_block.c"), "-o", tmp_path / "job"], check=True)
    job = run(*ENDLESS, "--nproc", 4, tmp_path / "job", expect=3)
    assert "[1] saved" in job.stdout and "cut short" not in job.stderr


def test_an_asynchronous_save_is_finished_by_all_hosts(make_cluster):
    needs.package("torch")
    cluster = make_cluster(2)
    command = [*ENDLESS, "--nnodes", 2, "--store", "tcp://node0:29400"]
    script = program("grace/fail_during_async_save.py")
    for job in [cluster.launch(host, *command, script) for host in cluster.hosts]:
        assert job.wait() == 1
        assert "failed: rank 1 on node1 raised ValueError" in job.stderr
    assert (cluster.folder / "checkpoint/.metadata").exists()


def test_the_cause_finishes_its_finally_block_though_its_victim_spoke_first():
    needs.package("torch")
    job = run(*ENDLESS, "--nproc", 2, program("grace/fail_then_save_in_finally.py"), expect=1)
    assert "[1] saved" in job.stdout
    assert re.search("failed: rank 1 .*bad batch", job.stderr)
