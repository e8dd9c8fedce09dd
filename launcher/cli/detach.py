"""The command's side of `--detach`: it forks the job, and waits until that has started or failed to."""

from __future__ import annotations

import contextlib
import os
import signal
import sys

from dlaunch.launcher import schedulers
from dlaunch.launcher.child.channel import JOB_SIGNALS
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.failure.outcome import signal_name
from dlaunch.launcher.logs.detach import STARTED, require_home

# A hang-up is not among them: the user has asked for a job that outlives the login.
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)


def detach(report_path: str | None) -> int | None:
    """The exit status in the command, and None in the job. The caller holds back the job's signals."""
    if report_path in ("/dev/stdout", "/dev/stderr", "/dev/fd/1", "/dev/fd/2"):
        raise RequestError(f"a detached job cannot write its report to {report_path}; name a file")
    if schedulers.in_our_own_step():  # srun has been detached
        require_home()
        return None
    if os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        raise RequestError(
            "--detach would end this Slurm task, and Slurm would then kill the job. "
            "Leave --detach out; submit the job with sbatch to let it outlive your login"
        )
    require_home()
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        return _wait_for_start(pid, reader)
    os.setsid()
    os.close(reader)
    _leave_callers_files(stderr=writer)
    return None


def _leave_callers_files(stderr: int) -> None:
    """Whoever reads one to its end would wait for the job. As under nohup, a file or pipe stays stdin."""
    os.dup2(stderr, 2)
    os.close(stderr)
    with open(os.devnull, "r+b") as null:
        for fd in (0, 1) if os.isatty(0) else (1,):
            os.dup2(null.fileno(), fd)
    for fd in map(int, os.listdir("/dev/fd")):
        is_named = any(word.endswith(f"/fd/{fd}") for word in sys.argv)  # as by a shell's <(...)
        with contextlib.suppress(OSError):  # the listing's own
            if fd > 2 and not is_named and os.get_inheritable(fd):
                os.close(fd)


def _wait_for_start(pid: int, reader: int) -> int:
    passed_on = []

    def pass_on(signum: int, _: object) -> None:
        passed_on.append(signum)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signum)

    for signum in _PASSED_ON:
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
    with open(reader, "rb") as stderr:
        for line in stderr:
            said, mark, job_id = line.partition(STARTED)
            _write(2, said)
            if mark:
                signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)  # too late: the job is said to run
            if mark and not passed_on:
                _write(2, _advice(job_id.decode().strip()).encode())
                _write(1, job_id)
                return 0
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
    if (status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) < 0:
        _write(2, f"dlaunch: the job was killed by {signal_name(-status)} before it had started\n".encode())
        return 128 - status
    return status


def _advice(job_id: str) -> str:
    follow = f"dlaunch logs --follow {job_id}"
    if os.environ.get("SLURM_JOB_ID") or schedulers.in_batch_job():
        return (
            "dlaunch: warning: the job ends with its allocation, so when this shell or batch script does. "
            f"To wait for it: {follow}\n"
        )
    return f"dlaunch: for its output: {follow}\n" if os.isatty(2) else ""


def _write(fd: int, data: bytes) -> None:
    with contextlib.suppress(OSError), open(fd, "wb", closefd=False) as file:  # nobody reads it
        file.write(data)
