"""Supervision through psutil alone. Linux is hidden from dlaunch; none of this has run on macOS itself."""

import json
import os
import re
import signal
import sys

import psutil
import pytest

from support.jobs import ROOT, Job, alive, eventually, pids, run, write_script
from support.programs import program

STRAYS = program("not_linux/leave_strays.py")


@pytest.fixture(autouse=True)
def not_linux(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/not_linux"), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))


def test_ranks_start_fresh_and_communicate():
    job = run("--nproc", 2, "--verbose", "--grace", "100s", program("not_linux/communicate.py"), timeout=30)
    assert sorted(job.stdout.splitlines()) == ["[0] [2.] []", "[0] uploaded", "[1] [2.] []"]
    assert "fresh processes" in job.stderr and "preloading nothing: it needs Linux" in job.stderr


def test_named_modules_are_refused(tmp_path):
    job = run("--preload", "numpy", write_script(tmp_path, "pass"), expect=2)
    assert "--preload needs Linux" in job.stderr


def test_a_failure_names_its_cause_and_ends_every_stray_but_no_stranger():
    with (
        Job("100", command=["sleep"]) as stranger,
        Job("--nproc", 2, STRAYS, "seen") as job,
    ):
        job.expect("ready", 2)
        guardian = psutil.Process(int(re.findall(r"parent=(\d+)", job.stdout)[0]))
        assert len(guardian.children()) == 2, "it was handed orphans, so Linux is not hidden"
        job.process.send_signal(signal.SIGUSR1)  # rank 0 has no handler, and must not die of it
        assert job.wait() == 1
        assert re.search(r"rank 1 .*ValueError.*a bad batch", job.stderr), job.stderr
        assert len(pids(job.stdout)) == 6 and not any(map(alive, pids(job.stdout)))
        assert alive(stranger.process.pid)


@pytest.mark.slow
@pytest.mark.parametrize(("signum", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_nothing_outlives_the_launcher(signum, status):
    with Job("--nproc", 2, "--grace", "0.5s", STRAYS) as job:  # `&` ignores INT
        job.expect("ready", 2)
        job.process.send_signal(signum)
        assert job.wait() == status
        assert len(pids(job.stdout)) == 5
        eventually(lambda: not any(map(alive, pids(job.stdout))), 10)


@pytest.mark.slow
def test_a_job_is_shown_and_stopped():
    with Job("--nproc", 2, program("control/sleep_in_train.py")) as job:
        job.expect("ready", 2)
        shown = json.loads(run("status", "--json").stdout)["job"]
        assert (shown["state"], shown["live"]) == ("running", True)
        assert "in train" in run("stacks").stdout
        run("stop")
        assert job.wait() == 143


def test_the_pulse_tells_running_python_from_one_long_call():
    script = program("not_linux/block_then_run.py")
    assert run(script, command=[sys.executable], timeout=20).stdout == "still, then moving\n"


@pytest.mark.slow
def test_the_health_check_skips_what_only_linux_shows():
    checks = json.loads(run("health-check", "--json").stdout)["checks"]
    skipped = {check["name"] for check in checks if "only on Linux" in check["detail"]}
    assert skipped == {"memory", "shared-memory", "locked-memory", "infiniband"}
    assert {"cpu", "mpi", "all-reduce"} <= {check["name"] for check in checks if check["status"] == "ok"}
    assert not [check for check in checks if "could not run" in check["detail"]]


def test_windows_is_told_so_in_a_sentence():
    script = program("not_linux/dlaunch_on_windows.py")
    job = run(script, "train.py", command=[sys.executable], env={"PYTHONPATH": ""}, expect=1)
    assert job.stderr == "dlaunch: Windows is not supported; run it under WSL\n"
