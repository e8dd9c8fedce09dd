"""However a job ends, it ends soon, with the right status, and leaves nothing."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from support import needs
from support.jobs import DLAUNCH, Job, alive, eventually, pids, run, write_script
from support.programs import program

BOTH_STARTS = pytest.mark.parametrize("preload", [pytest.param("none", marks=pytest.mark.slow), "numpy"])


@BOTH_STARTS
@pytest.mark.parametrize(
    ("action", "status"),
    [
        ("exception", 1),
        ("status", 5),
        ("message", 1),
        ("no-teardown", 9),
        ("killed", 137),
        ("stuck-at-exit", 1),
        ("thread-left", 4),
    ],
)
def test_a_failing_rank_ends_the_job_with_its_status(preload, action, status):
    script = program("ending/fail_in_rank_1.py")
    job = run("--nproc", 3, "--preload", preload, script, action, status, expect=status, timeout=20)
    assert "failed: rank 1 on" in job.stderr


@BOTH_STARTS
@pytest.mark.parametrize("ending", ["failure", "TERM", "KILL", "guardian"])
def test_no_process_or_segment_outlives_the_job(preload, ending):
    script = program("ending/leave_daemon_and_segments.py")
    with Job("--nproc", 2, "--grace", "0.5", "--preload", preload, script, stdin=subprocess.PIPE) as job:
        job.expect("pid ", 4)
        segments = set(re.findall(r"segment (\S+)", job.stdout))
        assert any("mpich_shm" in path for path in segments)
        assert all(map(alive, pids(job.stdout)))
        assert all(map(os.path.exists, segments))
        family = [process.pid for process in job.descendants()]
        if ending == "failure":
            job.process.stdin.close()
        elif ending == "guardian":
            # Python's resource tracker may or may not outlive the ranks for long enough to remove these.
            segments = {path for path in segments if "psm_" not in path or os.unlink(path)}
            psutil.Process(job.process.pid).children()[0].kill()
        else:
            job.process.send_signal(getattr(signal, f"SIG{ending}"))
        assert job.wait(20) == {"failure": 3, "TERM": 143, "KILL": -9, "guardian": 125}[ending]
        patience = 10 if ending in ("KILL", "guardian") else 0
        eventually(
            lambda: not any(map(alive, [*pids(job.stdout), *family])), patience, "the end of every process"
        )
        eventually(lambda: not any(map(os.path.exists, segments)), patience, f"the removal of {segments}")


@pytest.mark.slow
def test_leftover_children_of_a_success_get_the_grace_and_no_more():
    job = run("--grace", 3, program("ending/leave_children.py"), timeout=20)
    assert "uploaded" in job.stdout
    assert "sleep 600" in job.stderr
    assert not alive(pids(job.stdout)[0])


def test_a_thread_of_gloos_that_outlasts_the_script_does_not_abort_a_success():
    needs.package("torch")
    assert "gloo's thread has finished" in run("--nproc", 2, program("ending/leave_gloo_at_work.py")).stdout


def test_what_dlaunch_did_not_start_is_left_alone(tmp_path):
    """A shell that execs dlaunch makes its own background job dlaunch's child."""
    shell = ["sh", "-c", 'sleep 600 >/dev/null 2>&1 & echo pid $!; exec "$@"', "sh"]
    foreign = f"/dev/shm/mpich_shm_{os.urandom(4).hex()}_0"
    open(foreign, "x").close()
    job = run(write_script(tmp_path, "raise SystemExit(1)"), wrap=shell, expect=1)
    assert alive(pids(job.stdout)[0])
    os.kill(pids(job.stdout)[0], signal.SIGKILL)
    os.unlink(foreign)


HANDLER = program("signals/print_stop_signals.py")


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stop_signal_reaches_each_rank_once_and_sets_the_status(signum):
    with Job("--nproc", 2, HANDLER, "leave") as job:
        job.expect("ready", 2)
        job.process.send_signal(signum)
        assert job.wait(20) == 128 + signum
    assert re.findall(r"got (\w+)", job.stdout) == [signum.name] * 2


def test_a_second_ctrl_c_kills():
    with Job("--nproc", 2, "--grace", "10m", HANDLER) as job:
        job.expect("ready", 2)
        job.process.send_signal(signal.SIGINT)
        job.expect("got SIGINT", 2)
        job.process.send_signal(signal.SIGINT)
        assert job.wait(20) == 130


def test_a_stop_during_a_slow_preload_does_not_wait_for_it(tmp_path):
    write_script(tmp_path, "import time\nprint('importing')\ntime.sleep(600)", "slow.py")
    with Job("--nproc", 2, "--preload", "slow", write_script(tmp_path, "")) as job:
        job.expect("importing")
        job.process.terminate()
        assert job.wait(20) == 143


@BOTH_STARTS
def test_an_ignored_signal_stays_ignored(tmp_path, preload):
    source = "import signal, sys\nprint('ignored', signal.getsignal(1) == signal.SIG_IGN)\nsys.stdin.read()"
    script = write_script(tmp_path, source)
    with Job("--preload", preload, script, command=["nohup", *DLAUNCH], stdin=subprocess.PIPE) as job:
        job.expect("ignored True")
        job.process.send_signal(signal.SIGHUP)
        job.process.stdin.close()
        assert job.wait() == 0


def test_a_program_starts_with_clean_signals():
    status = run("grep", "^Sig[BI]", "/proc/self/status").stdout
    assert [int(line.split()[1], 16) & 0x7FFFFFFF for line in status.splitlines()] == [0, 0]


def test_closed_standard_streams_and_an_ignored_sigchld_do_no_harm():
    def meddle():
        os.close(0)
        os.close(1)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    run("--nproc", 2, sys.executable, "-c", "print('x'); raise SystemExit(6)", preexec_fn=meddle, expect=6)
