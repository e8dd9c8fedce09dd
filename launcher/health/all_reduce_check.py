"""This host's part in an all-reduce across hosts: a node of a small job, in a process that can be killed."""

from __future__ import annotations

import signal
import subprocess
import sys

from dlaunch.launcher import codec, formatting, launch
from dlaunch.launcher.child.channel import JOB_SIGNALS
from dlaunch.launcher.config import configure
from dlaunch.launcher.config.output import SILENT
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.failure import verdict
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.health.fault_isolation import Trial
from dlaunch.launcher.health.host import Setting, all_reduce
from dlaunch.launcher.health.host.local_job import JobResults, run_job
from dlaunch.store.errors import DlaunchError

# The current folder is taken off the path: a file there may have the name of a module of ours.
_NODE = f"import sys; sys.path[:] = filter(None, sys.path); from {__name__} import main; main()"
_STOP_PATIENCE = 3.0
_WORST_FIRST = ("wrong", "error", "skip", "ok")


@dataclass(frozen=True)
class GroupMember:
    job_id: str
    nnodes: int
    node_rank: int


def take_part(member: GroupMember, setting: Setting, limit: float) -> Trial:
    request = LaunchRequest(
        (all_reduce.__name__,),
        module=True,
        python=setting.python or None,
        nproc=setting.nproc,
        device=setting.device,
        preload="none",
        job_id=member.job_id,
        nnodes=(member.nnodes, member.nnodes),
        node_rank=member.node_rank,
        store=setting.store,
        token=setting.token or "",
        grace=0.5,
        output=SILENT,
        record=False,
        watch_ports=False,
    )
    pipe, late = subprocess.PIPE, False
    with subprocess.Popen([sys.executable, "-c", _NODE], stdin=pipe, stdout=pipe) as node:
        try:
            node.communicate(codec.dumps(request), limit)
        except subprocess.TimeoutExpired:
            late = True
        finally:
            ended = _stop(node)
    worst = min(ended.results, key=lambda result: _WORST_FIRST.index(result.state), default=None)
    if worst and (len(ended.results) == setting.nproc or worst.state in ("wrong", "error")):
        return Trial(worst.state, worst.detail)
    if late:
        return Trial("error", f"the all-reduce did not end within {formatting.duration(limit)}", is_late=True)
    why = verdict.headline(ended.cause) if ended.cause else f"it ended with status {node.returncode}"
    return Trial("error", why)


def _stop(node: subprocess.Popen[bytes]) -> JobResults:
    node.send_signal(signal.SIGQUIT)
    try:
        return codec.loads(JobResults, node.communicate(timeout=_STOP_PATIENCE)[0].rpartition(b"\n")[2])
    except (subprocess.TimeoutExpired, ValueError):
        node.kill()  # its guardian clears the ranks away
        return JobResults([], None)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        ended = run_job(configure.configure(codec.loads(LaunchRequest, sys.stdin.buffer.read())))
    except (DlaunchError, OSError) as error:
        ended = JobResults([], launch.failed_start(error).cause)
    sys.stdout.buffer.write(b"\n" + codec.dumps(ended))  # Python's start-up may print too
