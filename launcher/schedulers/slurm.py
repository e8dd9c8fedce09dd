"""Under Slurm, the allocation fills in the options that the user left out, and overrules none."""

from __future__ import annotations

import os
from typing import Any

from dlaunch.collectives.external.slurm_counts import parse_counts
from dlaunch.collectives.external.slurm_port import store_port
from dlaunch.launcher import formatting
from dlaunch.launcher.config.rank_env import NODE_MARK
from dlaunch.launcher.errors import UsageError
from dlaunch.launcher.schedulers import slurm_allocation
from dlaunch.launcher.schedulers.slurm_allocation import Allocation, number
from dlaunch.launcher.schedulers.slurm_line import corrected, names_nproc
from dlaunch.launcher.schedulers.slurm_step import RANKS_PER_NODE, gpus_of_tasks, srun_words, start_step


def adapt(values: dict[str, Any]) -> dict[str, Any]:
    """The values for this node's agent. Where no step has been started yet, this starts one instead."""
    values = dict(values)
    if NODE_MARK in os.environ or not os.environ["SLURM_JOB_ID"]:  # a rank's variables are its agent's
        return values
    allocation = slurm_allocation.read_allocation()
    if allocation is None:
        return values
    placed_by_hand = values["nnodes"] and values["store"] and values["node_rank"] is not None
    if placed_by_hand and (allocation.step is None or values["job_id"]):
        return values
    if allocation.step is None:
        return _outside_step(values, allocation)
    return _as_task(values, allocation, allocation.step)


def _outside_step(values: dict[str, Any], allocation: Allocation) -> dict[str, Any]:
    """In a batch script, or a shell from salloc or `srun --pty`."""
    allocated = len(allocation.hosts)
    fewest, most = values["nnodes"] or (allocated, allocated)
    if fewest > allocated and not _spans_allocations(values):
        raise _wrong_node_count(values, "job", allocated)
    nodes = allocated if fewest < most else min(most, allocated)
    if nodes > 1 and values["node_rank"] is not None:
        raise UsageError(
            f"--node-rank would be the same on all {nodes} nodes of this Slurm job. Run:"
            + corrected(values, node_rank=None)
        )
    here = os.environ.get("SLURMD_NODENAME")
    stays_here = nodes == 1 and here in allocation.hosts
    tasks = [allocation.tasks[allocation.hosts.index(str(here))]] if stays_here else allocation.tasks[:nodes]
    if allocation.has_several_tasks_per_node and (values["nproc"] or 0) * nodes > sum(tasks):
        raise UsageError(
            f"--nproc {values['nproc']} on {formatting.count(nodes, 'node')} is more than the "
            f"{formatting.count(sum(tasks), 'task')} that this Slurm job has there. "
            "Ask Slurm for more, or run:" + corrected(values, nproc=None)
        )
    by_tasks = allocation.has_several_tasks_per_node and not values["nproc"] and not names_nproc(values)
    if not stays_here:
        start_step(values, allocation, nodes, by_tasks=by_tasks)
    if by_tasks:
        values["nproc"] = tasks[0]
    values["job_id"] = values["job_id"] or _job_id(values, os.urandom(3).hex())
    return values


def _as_task(values: dict[str, Any], allocation: Allocation, step: int) -> dict[str, Any]:
    nodes, index = len(allocation.hosts), number("SLURM_NODEID", 0)
    if index >= nodes:
        raise UsageError(f"SLURM_NODEID={index} does not fit the step's nodes, {allocation.nodelist}")
    if allocation.has_several_tasks_per_node:
        raise _several_tasks(values, allocation)
    if RANKS_PER_NODE in os.environ:
        values["nproc"] = slurm_allocation.counts(RANKS_PER_NODE, nodes)[index]
        del os.environ[RANKS_PER_NODE]
    fewest, most = values["nnodes"] = values["nnodes"] or (nodes, nodes)
    if most > nodes and _spans_allocations(values):
        return values
    if fewest > nodes or fewest == most != nodes:
        raise _wrong_node_count(values, "step", nodes)
    if not _spans_allocations(values):
        values["started_nodes"] = nodes
    if values["node_rank"] in (None, index) and nodes <= most:  # beyond MAX, any node may be the spare
        values["node_rank"], values["expected_hosts"] = index, allocation.hosts
    values["job_id"] = values["job_id"] or _job_id(values, str(step) if step else "")
    if most > 1 and not values["store"]:
        port = store_port(number("SLURM_JOB_ID", 0), step, number("SLURM_RESTART_COUNT", 0))
        values["store"] = f"tcp://{allocation.hosts[0]}:{port}"
    return values


def _spans_allocations(values: dict[str, Any]) -> bool:
    """With a store and a name of its own, a job can have nodes that this allocation knows nothing of."""
    return bool(values["store"] and values["job_id"])


def _job_id(values: dict[str, Any], part: str) -> str:
    """Launches within one Slurm job need telling apart only on a store that they could share."""
    job = number("SLURM_JOB_ID", 0)
    return f"{job}.{part}" if values["store"] and part else str(job)


def _wrong_node_count(values: dict[str, Any], what: str, nodes: int) -> UsageError:
    fewest, most = values["nnodes"]
    asked = f"{fewest}:{most}" if fewest < most else str(most)
    return UsageError(
        f"--nnodes {asked} contradicts this Slurm {what}, which has {formatting.count(nodes, 'node')}. "
        f"Ask Slurm for --nodes={fewest}, or run:"
        + corrected(values, srun_words(nodes) if what == "step" else (), nnodes=None)
    )


def _several_tasks(values: dict[str, Any], allocation: Allocation) -> UsageError:
    """Slurm has split the node's CPUs and GPUs between the tasks, so none of them can stand for the node."""
    nodes, tasks = len(allocation.hosts), sum(allocation.tasks)
    srun = [*srun_words(nodes), *gpus_of_tasks(min(allocation.tasks))]
    if cpus := parse_counts(os.environ.get("SLURM_JOB_CPUS_PER_NODE", "")):
        srun.append(f"--cpus-per-task={min(cpus)}")
    nproc = values["nproc"] or -(-tasks // nodes)
    return UsageError(
        f"srun started {tasks} tasks on {formatting.count(nodes, 'node')}, but dlaunch runs once on each "
        "node and starts the ranks itself. In a batch script, leave srun out. Or run this, "
        "with any other options that srun needs:" + corrected(values, srun, nproc=nproc, nnodes=None)
    )
