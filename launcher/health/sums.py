"""This host's part in an all-reduce across hosts: a node of a small job of its own, which can be killed."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass

from dlaunch.launcher import formatting
from dlaunch.launcher.config.rank_env import NODE_MARK
from dlaunch.launcher.health.fault_isolation import Trial
from dlaunch.launcher.health.host import Setting, all_reduce

_STOP_PATIENCE = 3.0
_WORST_FIRST = ("wrong", "error", "skip", "ok")


@dataclass(frozen=True)
class Place:
    job_id: str
    nnodes: int
    node_rank: int


def take_part(place: Place, setting: Setting, limit: float) -> Trial:
    options = {
        "--job-id": place.job_id,
        "--nnodes": place.nnodes,
        "--node-rank": place.node_rank,
        "--nproc": setting.nproc,
        "--device": setting.device,
        "--preload": "none",
        "--grace": 0.5,
    }
    words = [str(word) for pair in options.items() for word in pair]
    with tempfile.TemporaryDirectory(prefix="dlaunch-health-") as folder:
        env = _environment(setting, folder)
        command = [sys.executable, "-m", "dlaunch", *words, "-m", all_reduce.__name__]
        with subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as node:
            late = False
            try:
                node.communicate(timeout=limit)
            except subprocess.TimeoutExpired:
                late = True
            finally:
                output, errors = _stop(node)
    results = all_reduce.results_in(output)
    worst = min(results, key=lambda result: _WORST_FIRST.index(result.state), default=None)
    if worst and (len(results) == setting.nproc or worst.state in ("wrong", "error")):
        return Trial(worst.state, worst.detail)
    if late:
        return Trial("error", f"the all-reduce did not end within {formatting.duration(limit)}")
    verdict = errors.rpartition("dlaunch: ")[2].strip().splitlines()
    return Trial(
        "error", " ".join(" ".join(verdict[:2]).split()) or f"it ended with status {node.returncode}"
    )


def _environment(setting: Setting, folder: str) -> dict[str, str]:
    """The check's own DLAUNCH_ options are not this job's. The mark keeps it from asking Slurm for a step."""
    env = {
        name: text
        for name, text in os.environ.items()
        if not name.startswith("DLAUNCH_") or name == NODE_MARK
    }
    env["XDG_STATE_HOME"] = folder  # its record is of no use to anyone
    env["DLAUNCH_STORE"] = setting.store or ""
    if setting.token:
        env["DLAUNCH_TOKEN"] = setting.token
    else:
        env["DLAUNCH_NO_AUTH"] = "1"
    return env


def _stop(node: subprocess.Popen[bytes]) -> tuple[str, str]:
    node.send_signal(signal.SIGQUIT)
    try:
        output, errors = node.communicate(timeout=_STOP_PATIENCE)
    except subprocess.TimeoutExpired as timeout:
        node.kill()  # its guardian clears the ranks away
        output, errors = timeout.stdout or b"", timeout.stderr or b""
    return output.decode(errors="replace"), errors.decode(errors="replace")
