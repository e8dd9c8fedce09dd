"""Launches that do not fit their Slurm job, and the command line that would."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Sequence

from dlaunch.collectives import slurm
from dlaunch.launcher import formatting
from dlaunch.launcher.config import SUBCOMMANDS
from dlaunch.launcher.config.redaction import masked
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.schedulers.slurm.allocation import Allocation
from dlaunch.launcher.schedulers.slurm.gpus import as_typed, of_tasks


def wrong_node_count(request: LaunchRequest, what: str, nodes: int) -> RequestError:
    fewest, most = request.nnodes or (nodes, nodes)
    asked = f"{fewest}:{most}" if fewest < most else str(most)
    srun = srun_words(nodes) if what == "step" and not slurm.components() else ()
    return RequestError(
        f"--nnodes {asked} contradicts this Slurm {what}, which has {formatting.count(nodes, 'node')}. "
        f"Ask Slurm for --nodes={fewest}, or run:"
        + corrected(request, srun, nnodes=_nnodes_for(request, nodes))
    )


def several_tasks(request: LaunchRequest, allocation: Allocation) -> RequestError:
    """Slurm has split the node's CPUs and GPUs between the tasks, so none of them can stand for the node."""
    nodes, tasks = len(allocation.hosts), sum(allocation.tasks)
    problem = (
        f"srun started {tasks} tasks on {formatting.count(nodes, 'node')}, but dlaunch runs once on each "
        "node and starts the ranks itself."
    )
    if slurm.components():  # no one count of tasks or CPUs fits them all
        return RequestError(
            f"{problem} Ask for this heterogeneous job with sbatch or salloc, and in it run, without srun:"
            + corrected(request)
        )
    srun = [*srun_words(nodes), *of_tasks(min(allocation.tasks), os.environ)]
    if cpus := slurm.parse_counts(os.environ.get("SLURM_JOB_CPUS_PER_NODE", "")):
        srun.append(f"--cpus-per-task={min(cpus)}")
    nproc = request.nproc or -(-tasks // nodes)
    return RequestError(
        f"{problem} In a batch script, leave srun out. Or run this, with any other options that srun needs:"
        + corrected(request, srun, nproc=nproc, nnodes=_nnodes_for(request, nodes))
    )


def refuse_shared_nodes(hosts: Sequence[str]) -> None:
    if shared := [host for host, count in Counter(hosts).items() if count > 1]:
        raise RequestError(
            f"components of this heterogeneous Slurm job share {', '.join(shared)}, but dlaunch runs once "
            "on each node. Ask Slurm for --exclusive in each component"
        )


def refuse_first_component(request: LaunchRequest, allocation: Allocation) -> None:
    """That is all that a bare srun uses. No variable tells it from `srun --het-group=0`."""
    parts, nodes = slurm.components(), len(allocation.hosts)
    if len(parts) > 1 and set(allocation.hosts) <= set(slurm.expand(parts[0]["SLURM_JOB_NODELIST"])):
        raise RequestError(
            f"srun has started dlaunch on component 0 alone, of this heterogeneous Slurm job's {len(parts)}. "
            f"If that is meant, add --nnodes {nodes}. To use all, leave srun out:" + corrected(request)
        )


def srun_words(nodes: int) -> list[str]:
    return ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]


def _nnodes_for(request: LaunchRequest, nodes: int) -> int | None:
    """In a corrected line. Without the option, torchrun's line would mean one node."""
    return nodes if request.was_once_per_node else None


def corrected(request: LaunchRequest, srun: Sequence[str] = (), **changes: int | None) -> str:
    """The mended command line, on a line of its own. `nproc=4` sets --nproc, and `nproc=None` drops it."""
    options, command = _split(request)
    srun = srun and as_typed(srun)
    subcommand = [options.pop(0)] if options and options[0] in SUBCOMMANDS else []
    unset = []
    for key, value in changes.items():
        name, variable = "--" + key.replace("_", "-"), "DLAUNCH_" + key.upper()
        options = _without(options, name)
        if value is not None:
            options = [name, str(value), *options]
        elif variable in os.environ:
            unset += ["-u", variable]
    env = ["env", *unset] if unset else []
    # A --store with a password has been taken out of our words.
    has_login = masked(store := os.environ.get("DLAUNCH_STORE", "")) != store
    note = "\n    # with the store's URL in DLAUNCH_STORE" if has_login else ""
    return f"{note}\n    " + shlex.join([*env, *srun, "dlaunch", *subcommand, *options, *command])


def names_nproc(request: LaunchRequest, spelling: str = "--nproc") -> bool:
    """The value of `--nproc auto` is that of no --nproc at all."""
    options, _ = _split(request)
    is_typed = any(re.fullmatch(spelling, word.partition("=")[0]) for word in options)
    return is_typed or bool(os.environ.get("DLAUNCH_NPROC"))


def _split(request: LaunchRequest) -> tuple[list[str], list[str]]:
    words, command = sys.argv[1:], list(request.command)
    if command and words[-len(command) :] == command:
        return words[: -len(command)], command
    return words, []


def _without(options: list[str], name: str) -> list[str]:
    kept, words = [], iter(options)
    for word in words:
        if word.replace("_", "-") == name:
            next(words, None)
        elif not word.replace("_", "-").startswith(name + "="):
            kept.append(word)
    return kept
