"""Become an `srun` that runs this same command once on each node."""

from __future__ import annotations

import math
import os
import shutil
import signal
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from dlaunch.launcher.errors import UsageError
from dlaunch.launcher.schedulers.slurm_allocation import Allocation
from dlaunch.launcher.schedulers.slurm_line import corrected
from dlaunch.store.address import StoreAddress
from dlaunch.store.token import find_token

# Carries the allocation's tasks per node to the agents, since their own step has one task on each.
RANKS_PER_NODE = "DLAUNCH_SLURM_RANKS_PER_NODE"

_SETTINGS = (
    *("--whole", "--cpu-bind=none"),  # an agent's ranks share all that the job has on the node
    "--overlap",  # an interactive shell may be a step that holds it all
    *("--kill-on-bad-exit=0", "--wait=0"),  # the agents end each other, and agree on the exit status
    "--disable-status",  # the first Ctrl-C reaches the agents
    *("--export=ALL", "--input=0", "--mpi=none"),
)
# srun would read these as requests for each task, and give an agent the share of one rank.
_PER_TASK = (
    *("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPUS_PER_TASK"),
    *("SLURM_NTASKS_PER_", "SLURM_CPU_BIND", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_DISTRIBUTION"),
    *("SLURM_EXACT", "SLURM_EXCLUSIVE", "SLURM_PTY_"),
)


class PlannedStep(Exception):
    """Raised in a dry run, in place of starting the step."""

    def __init__(self, words: list[str], nproc_by_host: dict[str, int | None]) -> None:
        self.words, self.nproc_by_host = words, nproc_by_host


def srun_words(nodes: int) -> list[str]:
    return ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]


def start_step(values: Mapping[str, Any], allocation: Allocation, nodes: int, *, by_tasks: bool) -> NoReturn:
    """On the allocation's first `nodes` nodes. With `by_tasks`, each runs a rank for each of its tasks."""
    tasks = allocation.tasks[:nodes]
    gpus = gpus_of_tasks(min(tasks))
    if gpus and min(tasks) < max(tasks) and (by_tasks or (values["nproc"] or 0) > min(tasks)):
        raise UsageError(
            "with --gpus-per-task and uneven tasks per node, Slurm cannot give each agent all of its node's "
            "GPUs. Ask Slurm for --ntasks-per-node or --gpus-per-node, or run:"
            + corrected(values, nproc=min(tasks))
        )
    words = [*srun_words(nodes), *gpus]
    if (srun := shutil.which("srun")) is None:
        changes = {"nproc": -(-sum(tasks) // nodes)} if by_tasks else {}
        raise UsageError(
            "dlaunch needs srun to reach this Slurm job's nodes, and it is not on PATH. Where it is, run:"
            + corrected(values, words, **changes)
        )
    env = {name: value for name, value in os.environ.items() if not name.startswith(_PER_TASK)}
    if by_tasks:
        env[RANKS_PER_NODE] = ",".join(map(str, tasks))
    nodelist = allocation.nodelist if nodes == len(allocation.hosts) else ",".join(allocation.hosts[:nodes])
    words += [f"--nodelist={nodelist}", *_SETTINGS]
    if values.get("tolerant"):  # the others end without a frozen agent, which only srun can then remove
        words.append(f"--wait={math.ceil(values['join_timeout'])}")
    if values.get("dry_run"):
        counts = tasks if by_tasks else [values["nproc"]] * nodes
        raise PlannedStep(words, dict(zip(allocation.hosts, counts, strict=False)))
    if nodes > 1 and _uses_default_token(values):  # the nodes need not share a home folder
        env["DLAUNCH_TOKEN"] = find_token(None, create=True) or ""
    if values["verbose"]:
        print(f"dlaunch: starting a step: {' '.join(words)}", file=sys.stderr, flush=True)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.execve(srun, [*words, sys.executable, *sys.orig_argv[1:]], env)


def gpus_of_tasks(tasks: int) -> list[str]:
    """A step that names no GPUs inherits the job's --gpus-per-task, and so gets one task's."""
    kind, colon, each = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")
    return [f"--gpus-per-node={kind}{colon}{int(each) * tasks}"] if each.isdecimal() else []


def _uses_default_token(values: Mapping[str, Any]) -> bool:
    if values["no_auth"] or values["token_file"]:
        return False
    return not values["store"] or StoreAddress.parse(values["store"]).scheme == "tcp"
