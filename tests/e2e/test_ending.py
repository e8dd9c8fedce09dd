"""However a job ends, it ends soon, with the right status, and leaves nothing."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from support.jobs import DLAUNCH, Job, alive, eventually, run, write_script

BOTH_STARTS = pytest.mark.parametrize("preload", ["none", "numpy"])

STUBBORN = """
import os, signal, subprocess, sys, time
from multiprocessing import shared_memory
from mpi4py import MPI

ESCAPE = '''
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0:
    print("pid", os.getpid(), flush=True)
    time.sleep(600)
'''
subprocess.run([sys.executable, "-c", ESCAPE], start_new_session=True)
segment = shared_memory.SharedMemory(create=True, size=10)
open("/dev/shm/" + os.environ["DLAUNCH_ATTEMPT_SHM"] + "ours", "w").close()
for line in open("/proc/self/maps"):
    if "/dev/shm/" in line and "deleted" not in line:
        print("segment", line.split()[-1])
print("segment /dev/shm/" + os.environ["DLAUNCH_ATTEMPT_SHM"] + "ours")
print("pid", os.getpid())
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 0:
    sys.stdin.readline()
    os._exit(3)
time.sleep(600)
"""


def pids(job):
    return [int(pid) for pid in re.findall(r"pid (\d+)", job.stdout)]


@BOTH_STARTS
@pytest.mark.parametrize(
    ("action", "status"),
    [
        ("raise ValueError('bad batch')", 1),
        ("sys.exit(5)", 5),
        ("sys.exit('no data')", 1),
        ("os._exit(9)", 9),
        ("os.kill(os.getpid(), 9)", 137),
        ("atexit.register(time.sleep, 600); signal.signal(15, signal.SIG_IGN); raise KeyError(1)", 1),
        ("threading.Thread(target=time.sleep, args=[600]).start(); sys.exit(4)", 4),
    ],
)
def test_a_failing_rank_ends_the_job_with_its_status(tmp_path, preload, action, status):
    imports = "import atexit, os, signal, sys, threading, time"
    source = f"{imports}\nif os.environ['RANK'] == '1':\n  {action}\ntime.sleep(600)"
    job = run("--nproc", 3, "--preload", preload, write_script(tmp_path, source), expect=status, timeout=20)
    assert "failed: rank 1 on" in job.stderr


@BOTH_STARTS
@pytest.mark.parametrize("ending", ["failure", "TERM", "KILL", "guardian"])
def test_no_process_or_segment_outlives_the_job(tmp_path, preload, ending):
    script = write_script(tmp_path, STUBBORN)
    with Job("--nproc", 2, "--grace", "0.5", "--preload", preload, script, stdin=subprocess.PIPE) as job:
        job.expect("pid ", 4)
        segments = set(re.findall(r"segment (\S+)", job.stdout))
        assert any("mpich_shm" in path for path in segments)
        assert all(map(alive, pids(job)))
        assert all(map(os.path.exists, segments))
        family = [process.pid for process in psutil.Process(job.process.pid).children(recursive=True)]
        if ending == "failure":
            job.process.stdin.close()
        elif ending == "guardian":
            psutil.Process(job.process.pid).children()[0].kill()
            segments = {path for path in segments if "psm_" not in path or os.unlink(path)}
        else:
            job.process.send_signal(getattr(signal, f"SIG{ending}"))
        assert job.wait(20) == {"failure": 3, "TERM": 143, "KILL": -9, "guardian": 125}[ending]
        patience = 10 if ending in ("KILL", "guardian") else 0
        eventually(lambda: not any(map(alive, [*pids(job), *family])), patience, "the end of every process")
        eventually(lambda: not any(map(os.path.exists, segments)), patience, f"the removal of {segments}")


def test_leftover_children_of_a_success_get_the_grace_and_no_more(tmp_path):
    source = """
        import subprocess
        subprocess.Popen(["sh", "-c", "sleep 1.2; echo uploaded"], start_new_session=True)
        print("pid", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        """
    job = run("--grace", 3, write_script(tmp_path, source), timeout=20)
    assert "uploaded" in job.stdout
    assert "sleep 600" in job.stderr
    assert not alive(pids(job)[0])


def test_what_dlaunch_did_not_start_is_left_alone(tmp_path):
    """A shell that execs dlaunch makes its own background job dlaunch's child."""
    shell = ["sh", "-c", 'sleep 600 >/dev/null 2>&1 & echo pid $!; exec "$@"', "sh"]
    foreign = f"/dev/shm/mpich_shm_{os.urandom(4).hex()}_0"
    open(foreign, "x").close()
    job = run(write_script(tmp_path, "raise SystemExit(1)"), wrap=shell, expect=1)
    assert alive(pids(job)[0])
    os.kill(pids(job)[0], signal.SIGKILL)
    os.unlink(foreign)


HANDLER = """
import signal, sys, time
def note(signum, frame):
    print("got", signal.Signals(signum).name)
    if sys.argv[1:] == ["leave"]:
        sys.exit(0)
for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(signum, note)
print("ready")
time.sleep(600)
"""


def default_signals():
    for signum in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(signum, signal.SIG_DFL)


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stop_signal_reaches_each_rank_once_and_sets_the_status(tmp_path, signum):
    with Job("--nproc", 2, write_script(tmp_path, HANDLER), "leave", preexec_fn=default_signals) as job:
        job.expect("ready", 2)
        job.process.send_signal(signum)
        assert job.wait(20) == 128 + signum
    assert re.findall(r"got (\w+)", job.stdout) == [signum.name] * 2


def test_a_second_ctrl_c_kills(tmp_path):
    with Job(
        "--nproc", 2, "--grace", "10m", write_script(tmp_path, HANDLER), preexec_fn=default_signals
    ) as job:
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
    status = run("grep", "^Sig[BI]", "/proc/self/status", preexec_fn=default_signals).stdout
    assert [int(line.split()[1], 16) & 0x7FFFFFFF for line in status.splitlines()] == [0, 0]


def test_closed_standard_streams_and_an_ignored_sigchld_do_no_harm(tmp_path):
    def meddle():
        os.close(0)
        os.close(1)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    run("--nproc", 2, sys.executable, "-c", "print('x'); raise SystemExit(6)", preexec_fn=meddle, expect=6)
