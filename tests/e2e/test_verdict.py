"""A failed job names its real cause."""

import json
import os

import pytest

from dlaunch.launcher import cgroups
from support import needs
from support.jobs import run, write_script
from support.programs import line_of, program

GLOO = program("verdict/desert_gloo_group.py")


def failed(tmp_path, *command, expect, **popen):
    """The verdict and the report."""
    job = run("--report", tmp_path / "r.json", *command, expect=expect, cwd=tmp_path, **popen)
    verdict = job.stderr[job.stderr.rindex("dlaunch: job ") :]
    assert verdict.count("\n") <= 25
    return verdict, json.loads((tmp_path / "r.json").read_text())


@pytest.mark.parametrize("odd", ["slow exit", "late exception", "stuck in finally"])
def test_the_cause_is_the_rank_that_raised_and_not_the_first_to_exit(tmp_path, odd):
    needs.package("torch")
    options = ["--nproc", 4, "--grace", 3, "--log-dir", tmp_path]
    verdict, report = failed(tmp_path, *options, GLOO, odd, expect=1)
    cause = report["cause"]
    assert (cause["kind"], cause["rank"], cause["host"]) == ("exception", 3, os.uname().nodename)
    assert cause["message"] == "ZeroDivisionError: division by zero"
    assert "rank 3 on" in verdict.splitlines()[0]
    assert "1 / 0" in verdict
    assert "1 / 0" in cause["detail"]
    assert cause["log"].endswith("rank-3.log")
    assert cause["log"] in verdict
    if odd != "slow exit":
        assert "ranks 0-2 failed after it" in verdict


def test_a_rank_that_leaves_early_is_the_cause_of_the_errors_that_follow(tmp_path):
    needs.package("torch")
    _, report = failed(tmp_path, "--nproc", 4, GLOO, "early exit", expect=1)
    assert report["cause"]["rank"] == 3
    assert "exited with status 0" in report["cause"]["message"]


def test_a_connection_error_of_its_own_is_not_blamed_on_ranks_that_are_done(tmp_path):
    script = program("verdict/refused_after_peer_ends.py")
    assert failed(tmp_path, "--nproc", 2, script, expect=1)[1]["cause"]["rank"] == 0


def test_a_program_that_fails_is_shown_with_its_last_lines():
    job = run("sh", "-c", "seq 100 >&2; exit 3", expect=3)
    verdict = job.stderr.partition("failed: ")[2]
    assert "exited with status 3" in verdict
    assert "    100\n" in verdict


@pytest.mark.parametrize(
    ("imported", "preload"), [("os", "auto"), ("numpy", "numpy"), ("mpi4py.MPI", "auto"), ("paddle", "numpy")]
)
def test_a_crash_shows_the_python_stack(tmp_path, imported, preload):
    needs.package(imported.partition(".")[0])
    name = "verdict/segfault.py"
    verdict, report = failed(
        tmp_path, "--nproc", 2, "--preload", preload, program(name), imported, expect=139
    )
    assert report["cause"]["kind"] == "signal"
    assert "SIGSEGV" in verdict
    assert f'segfault.py", line {line_of(name, "string_at")}, in load' in verdict


@pytest.fixture
def memory_limited():
    """A command prefix that enters a new control group of 200 MiB."""
    needs.root()
    parent = next(cgroups.folders("memory"), None) or needs.lacking("a memory control group")
    group = os.path.join(parent, f"dlaunch-test-{os.urandom(4).hex()}")
    os.mkdir(group)
    try:
        limits = [
            name for name in ("memory.max", "memory.limit_in_bytes") if os.path.exists(f"{group}/{name}")
        ]
        with open(
            f"{group}/{(limits or needs.lacking('the memory controller for a child group'))[0]}", "w"
        ) as file:
            file.write(str(200 << 20))
        yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"]
    finally:
        os.rmdir(group)


def test_sigkill_is_out_of_memory_only_on_evidence(tmp_path, memory_limited):
    script = write_script(tmp_path, "x = b'x' * (1 << 30)")
    verdict, report = failed(tmp_path, script, wrap=memory_limited, expect=137)
    assert report["cause"]["kind"] == "oom"
    assert "peak 200 MiB against a limit of 200 MiB" in verdict
    script = write_script(tmp_path, "import os\nos.kill(os.getpid(), 9)")
    verdict, report = failed(tmp_path, script, wrap=memory_limited, expect=137)
    assert report["cause"]["kind"] == "signal"
    assert "ran out of memory" not in verdict


@pytest.mark.parametrize("folder", ["/dev/shm", "."])
def test_sigbus_points_at_dev_shm_only_when_it_is_full(tmp_path, folder):
    needs.root()
    name = "verdict/bus_error.py"
    small_shm = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"', "sh"]
    verdict, _ = failed(tmp_path, program(name), folder, wrap=small_shm, expect=135)
    assert f"line {line_of(name, 'memory[:]')}" in verdict
    assert ("/dev/shm is full (it holds 1 MiB)" in verdict) == (folder == "/dev/shm")


def test_every_node_shows_and_reports_the_same_verdict(make_cluster, tmp_path):
    cluster = make_cluster(2)
    script = program("verdict/assert_in_rank_3.py")
    command = ["--nnodes", 2, "--nproc", 2, "--store", "tcp://node0:29400", script]
    jobs = [cluster.launch(host, "--report", host.name, *command) for host in cluster.hosts]
    assert [job.wait() for job in jobs] == [1, 1]
    first, second = (job.stderr.partition("failed: ")[2] for job in jobs)
    assert first == second
    assert first.startswith("rank 3 on node1 raised AssertionError: bad batch")
    assert (tmp_path / "node0").read_text() == (tmp_path / "node1").read_text()
