"""srun passes most signals on to its tasks, but answers TERM and HUP by killing them, with nothing saved.

So dlaunch stays as its parent, and has Slurm deliver those two to the step.
"""

from __future__ import annotations

import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence

from dlaunch.collectives import slurm
from dlaunch.launcher.child import system
from dlaunch.launcher.child.channel import JOB_SIGNALS

_FATAL_TO_STEP = (signal.SIGTERM, signal.SIGHUP)
_SLURM_SECONDS = 60.0


def run_shielded(words: Sequence[str], env: Mapping[str, str]) -> int:
    """Returns srun's status, as a shell would give it."""
    parent, awaited = os.getpid(), {*JOB_SIGNALS, signal.SIGCHLD}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        awaited.remove(signal.SIGHUP)
    signal.signal(signal.SIGCHLD, lambda *_: None)  # if it were ignored, the status would be lost
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def prepare() -> None:
        system.die_with(parent)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    # In a session of its own, so that a signal to our group reaches it only through us.
    srun = subprocess.Popen(words, env=env, close_fds=False, start_new_session=True, preexec_fn=prepare)
    while (status := srun.poll()) is None:
        signum = signal.sigwait(awaited)
        if signum != signal.SIGCHLD and not (signum in _FATAL_TO_STEP and _signal_steps(srun.pid, signum)):
            srun.send_signal(signum)
    return status if status >= 0 else 128 - status


def _signal_steps(srun: int, signum: int) -> bool:
    """False if that srun has none yet, or Slurm refuses, as it does when it is ending the job itself."""
    jobs = [{**os.environ, **each}["SLURM_JOB_ID"] for each in slurm.components() or [{}]]
    host = re.escape(os.uname().nodename.partition(".")[0])
    try:
        listing = "".join(_ask("scontrol", "--oneliner", "show", "step", job) for job in jobs)
        steps = re.findall(rf"^StepId=(\S+) .* SrunHost:Pid={host}(?:\.\S*)?:{srun}\b", listing, re.MULTILINE)
        if steps:
            _ask("scancel", f"--signal={int(signum)}", *steps)
    except (OSError, subprocess.SubprocessError):
        return False
    return bool(steps)


def _ask(*words: str) -> str:
    return subprocess.run(
        words,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=True,
        timeout=_SLURM_SECONDS,
    ).stdout
