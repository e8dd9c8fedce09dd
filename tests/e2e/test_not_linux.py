"""Supervision through psutil alone. Linux is hidden from dlaunch; none of this has run on macOS itself."""

import json
import os
import re
import signal
import sys

import psutil
import pytest

from support.jobs import ROOT, Job, alive, eventually, run, write_script

# Each stray can be found in one way only: by a variable, its session, its parent, or having been seen.
STRAYS = """
    import os, signal, subprocess, sys, time

    def stray(how, shell, **options):
        shell = subprocess.Popen(["/bin/sh", "-c", shell], stdout=subprocess.PIPE, **options)
        print(f"{how} pid={int(shell.stdout.readline())}", flush=True)
        return shell

    orphan = "/bin/sleep 100 & echo $!"
    if os.environ["RANK"] == "0":
        stray("marked", orphan, start_new_session=True).wait()
        stray("in session", orphan, env={}).wait()
        stray("child", "echo $$; exec /bin/sleep 100", env={}, start_new_session=True)
        if "seen" in sys.argv:
            stray("seen", orphan + "; /bin/sleep 2", env={}, start_new_session=True).wait()
    else:
        signal.signal(signal.SIGUSR1, lambda *_: int("a bad batch"))
    print(f"ready pid={os.getpid()} parent={os.getppid()}", flush=True)
    time.sleep(100)
"""


@pytest.fixture(autouse=True)
def not_linux(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/not_linux"), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))


def pids(job):
    return [int(pid) for pid in re.findall(r"pid=(\d+)", job.stdout)]


def test_ranks_start_fresh_and_communicate(tmp_path):
    source = """
        import numpy as np
        import dlaunch
        import os, socket, subprocess, sys

        comm = dlaunch.init()
        if comm.rank == 0:
            with socket.socket() as server:  # without SO_REUSEADDR, Linux refuses a held port as BSD does
                server.bind(("", int(os.environ["MASTER_PORT"])))
            subprocess.run(["sh", "-c", "(sleep 0.5; echo uploaded) &"], start_new_session=True)
        print(comm.all_reduce(np.ones(1)), [name for name in sys.modules if name.endswith("child.linux")])
    """
    job = run("--nproc", 2, "--verbose", "--grace", "100s", write_script(tmp_path, source), timeout=30)
    assert sorted(job.stdout.splitlines()) == ["[0] [2.] []", "[0] uploaded", "[1] [2.] []"]
    assert "fresh processes" in job.stderr and "preloading nothing: it needs Linux" in job.stderr


def test_named_modules_are_refused(tmp_path):
    job = run("--preload", "numpy", write_script(tmp_path, "pass"), expect=2)
    assert "--preload needs Linux" in job.stderr


def test_a_failure_names_its_cause_and_ends_every_stray_but_no_stranger(tmp_path):
    with (
        Job("100", command=["sleep"]) as stranger,
        Job("--nproc", 2, write_script(tmp_path, STRAYS), "seen") as job,
    ):
        job.expect("ready", 2)
        guardian = psutil.Process(int(re.findall(r"parent=(\d+)", job.stdout)[0]))
        assert len(guardian.children()) == 2, "it was handed orphans, so Linux is not hidden"
        job.process.send_signal(signal.SIGUSR1)  # rank 0 has no handler, and must not die of it
        assert job.wait() == 1
        assert re.search(r"rank 1 .*ValueError.*a bad batch", job.stderr), job.stderr
        assert len(pids(job)) == 6 and not any(map(alive, pids(job)))
        assert alive(stranger.process.pid)


@pytest.mark.parametrize(("signum", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_nothing_outlives_the_launcher(tmp_path, signum, status):
    with Job("--nproc", 2, "--grace", "0.5s", write_script(tmp_path, STRAYS)) as job:  # `&` ignores INT
        job.expect("ready", 2)
        job.process.send_signal(signum)
        assert job.wait() == status
        assert len(pids(job)) == 5
        eventually(lambda: not any(map(alive, pids(job))), 10)


def test_a_job_is_shown_and_stopped(tmp_path):
    source = """
        import time
        def train():
            print("ready", flush=True)
            time.sleep(100)
        train()
    """
    with Job("--nproc", 2, write_script(tmp_path, source)) as job:
        job.expect("ready", 2)
        shown = json.loads(run("status", "--json").stdout)["job"]
        assert (shown["state"], shown["live"]) == ("running", True)
        assert "in train" in run("stacks").stdout
        run("stop")
        assert job.wait() == 143


def test_the_pulse_tells_running_python_from_one_long_call():
    source = """if True:
        import os, threading, time
        from dlaunch.launcher.child.portable import MainThreadPulse

        def look():
            while pulse.has_beaten():  # until the main thread is in its call
                time.sleep(0.05)
            os.write(writer, b"!")

        pulse, (reader, writer) = MainThreadPulse(), os.pipe()
        threading.Thread(target=look).start()
        os.read(reader, 1)
        while not pulse.has_beaten():
            time.sleep(0.01)
        print("still, then moving")
    """
    assert run("-c", source, command=[sys.executable], timeout=20).stdout == "still, then moving\n"


def test_the_health_check_skips_what_only_linux_shows():
    checks = json.loads(run("health-check", "--json").stdout)["checks"]
    skipped = {check["name"] for check in checks if "only on Linux" in check["detail"]}
    assert skipped == {"memory", "shared-memory", "locked-memory", "infiniband"}
    assert {"cpu", "mpi", "all-reduce"} <= {check["name"] for check in checks if check["status"] == "ok"}
    assert not [check for check in checks if "could not run" in check["detail"]]


def test_windows_is_told_so_in_a_sentence():
    source = """if True:
        import sys, click
        sys.modules.update(dict.fromkeys(("resource", "fcntl", "termios", "pwd")))
        from dlaunch.launcher.cli import main
        sys.platform = "win32"
        main()
    """
    job = run("-c", source, "train.py", command=[sys.executable], env={"PYTHONPATH": ""}, expect=1)
    assert job.stderr == "dlaunch: Windows is not supported; run it under WSL\n"
