"""Steps are counted in unchanged scripts, a job's end tells of them, and --step-timeout guards them."""

import json
import os
import re
import subprocess
import sys

import pytest

import dlaunch
from support import needs
from support.jobs import Job, run, write_script
from support.programs import line_of, program
from support.sshd import Logins

HANGING = program("steps/hanging.py")


def counts(job):
    return dict(re.findall(r"^(\w+): (.*)$", job.stdout, re.MULTILINE))


def loops_in(name):
    return re.findall(r"^def (\w+)\(\):\n(?!    dist.init)", program(name).read_text(), re.MULTILINE)


@pytest.mark.timeout(360)
def test_each_torch_loop_is_counted_and_compiles_as_without_dlaunch():
    needs.package("torch")
    script = program("steps/torch_loops.py")
    job = run("--nproc", 1, script, timeout=240)
    assert counts(job) == dict.fromkeys(loops_in("steps/torch_loops.py"), "12 optimizer"), job.output
    plain = subprocess.run([sys.executable, script, "compiled"], capture_output=True, text=True, timeout=120)
    assert " frames, " in plain.stdout
    assert plain.stdout.splitlines()[0] in job.stdout.splitlines()


def test_each_paddle_loop_is_counted():
    needs.package("paddle")
    job = run("--nproc", 1, program("steps/paddle_loops.py"))
    assert counts(job) == dict.fromkeys(loops_in("steps/paddle_loops.py"), "12 optimizer"), job.output


@pytest.mark.parametrize(
    ("library", "shell"),
    [("dlaunch", []), ("torch", []), ("mpi4py", []), ("mpi4py", ["env", sys.executable])],
)
def test_the_rhythm_of_collectives_gives_the_steps(library, shell):
    needs.package(library)
    job = run("--nproc", 2, *shell, program("steps/rhythm.py"), library, 100)
    assert " ran 100 steps (by the rhythm of its collectives), " in job.stderr.splitlines()[-1]


def test_collectives_that_come_too_fast_are_left_alone_and_the_timeout_says_so(tmp_path):
    source = """
        import time, dlaunch, numpy
        from dlaunch.collectives.progress import progress
        comm = dlaunch.init()
        for step in range(20):
            time.sleep(0.001)
            comm.barrier()
        while isinstance(type(progress).current, property) and progress.entered < 20_000:
            comm.all_reduce(numpy.ones(1))
    """
    job = run("--nproc", 1, "--step-timeout", "1m", write_script(tmp_path, source))
    assert "no step was counted, so --step-timeout did not guard this job" in job.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("library", "script", "optimizer"),
    [
        ("torch", "own_checkpoint.py", "Adam"),
        ("torch", "own_checkpoint.py", "SGD"),
        ("paddle", "paddle_checkpoint.py", "SGD"),
    ],
)
def test_an_optimizer_tells_from_where_a_script_went_on(tmp_path, library, script, optimizer):
    needs.package(library)
    job = run("--nproc", 1, "--max-restarts", 2, program(f"steps/{script}"), optimizer, cwd=tmp_path)
    assert re.search(r"ran 20 steps, \S+ steps/s, 2 restarts, 10 steps redone, goodput \d+%\n$", job.stderr)


def check_the_retried_hang(job, report, doing, line):
    place = f"hanging.py:{line_of('steps/hanging.py', line)} in load"
    said = (
        rf"attempt 1 failed: no step has finished for \S+ \(--step-timeout\): ranks 0-1 on .* are {doing}, at"
    )
    assert re.search(rf"{said} \S+{place}", job.stderr)
    assert job.stderr.count(line) == 1
    assert job.stderr.count(" ran 30 steps") == 1
    assert re.search(r"ran 30 steps, \S+ steps/s, 1 restart, 5 steps redone, goodput \d+%\n$", job.stderr)
    ended = json.loads(report.read_text())
    assert [ended[key] for key in ("steps", "restarts", "steps_redone", "slow")] == [30, 1, 5, []]
    assert 0 < ended["goodput"] < 1
    recorded = json.loads(run("status", ended["job_id"], "--json").stdout)["job"]
    assert all(recorded[key] == ended[key] for key in ("steps", "steps_redone", "goodput"))


def test_ranks_that_all_hang_on_a_file_are_retried(tmp_path):
    options = ["--nproc", 2, "--step-timeout", 2, "--max-restarts", 1, "--report", "end.json"]
    job = run(*options, HANGING, "file", 1, cwd=tmp_path)
    check_the_retried_hang(job, tmp_path / "end.json", "running", "os.open(mount")


def test_ranks_that_hold_the_gil_on_two_hosts_are_retried(make_cluster, tmp_path):
    cluster = make_cluster(2)
    logins = cluster.enter_context(Logins(cluster))
    options = ["--hosts", "node0:1,node1:1", "--max-restarts", 1, "--report", "end.json", "--preload", "none"]
    env = {**logins.env, "DLAUNCH_STEP_TIMEOUT": "2"}
    job = cluster.launch(cluster.infra, *options, HANGING, "gil", 1, env=env)
    assert job.wait() == 0, job.output
    check_the_retried_hang(job, tmp_path / "end.json", "holding the GIL", "PyDLL")


def test_a_restart_that_never_finishes_a_step_ends_too(tmp_path):
    options = ["--nproc", 1, "--step-timeout", 1, "--max-restarts", 1, "--report", "end.json"]
    job = run(*options, HANGING, "file", 2, cwd=tmp_path, expect=124)
    assert re.search(r"job \w+ failed: no step has finished \S+ after the restart", job.stderr)
    ended = json.loads((tmp_path / "end.json").read_text())
    assert (ended["cause"]["kind"], ended["attempts"], ended["steps"]) == ("stall", 2, 25)


def test_neither_a_slow_start_nor_an_idle_rank_is_a_timeout(tmp_path):
    source = """
        import os, time, dlaunch
        def wait_for(name):
            while not os.path.exists(name):
                time.sleep(0.01)
        wait_for("begin")
        for step in dlaunch.State({}, every=1000).steps(1000):
            if step == 60 or (step == 2 and os.environ["RANK"] == "1"):
                break
            time.sleep(0.05)
        open("end", "w") if os.environ["RANK"] == "0" else wait_for("end")
    """
    with Job("--nproc", 2, "--step-timeout", 2, write_script(tmp_path, source), cwd=tmp_path) as job:
        job.expect("no step has been counted yet")
        (tmp_path / "begin").touch()
        assert job.wait() == 0, job.output
    assert " ran 60 steps" in job.stderr


def test_launch_takes_the_timeout_from_its_variable(monkeypatch):
    def train():
        for step in dlaunch.State({}).steps(5):
            if step == 3:
                os.read(os.pipe()[0], 1)

    monkeypatch.setenv("DLAUNCH_STEP_TIMEOUT", "1")
    with pytest.raises(dlaunch.DlaunchError, match="no step has finished for"):
        dlaunch.launch(train, nproc=2)
