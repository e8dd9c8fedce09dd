"""Under Slurm, the allocation fills in the options that the user left out, and overrules none."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace

from dlaunch.collectives import slurm
from dlaunch.launcher import formatting
from dlaunch.launcher.config import program
from dlaunch.launcher.config.rank_env import is_inside_a_job
from dlaunch.launcher.config.request import LaunchRequest, PortChoice
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.schedulers.slurm.allocation import Allocation, counts, number, read_allocation
from dlaunch.launcher.schedulers.slurm.gpus import restore_requests
from dlaunch.launcher.schedulers.slurm.refusals import (
    corrected,
    names_nproc,
    refuse_first_component,
    refuse_shared_nodes,
    several_tasks,
    wrong_node_count,
)
from dlaunch.launcher.schedulers.slurm.srun import OWN_STEP, SrunStep, with_task_ids
from dlaunch.launcher.schedulers.slurm.step import RANKS_PER_NODE, plan_step


def resolve(request: LaunchRequest) -> LaunchRequest | SrunStep:
    if is_inside_a_job() or not os.environ["SLURM_JOB_ID"]:
        return request
    restore_requests()
    allocation = read_allocation()
    if allocation is None:
        return request
    resolved = _place(with_task_ids(request), allocation)
    if isinstance(resolved, LaunchRequest) and resolved.was_once_per_node and not number("SLURM_NODEID", 0):
        _warn_of_task_ids(resolved)
    if allocation.step is not None and OWN_STEP not in os.environ:
        slurm.warn_of_step_in_part()
    return resolved


def _place(request: LaunchRequest, allocation: Allocation) -> LaunchRequest | SrunStep:
    placed_by_hand = request.nnodes and request.store and request.node_rank is not None
    is_part = request.max_nodes > len(allocation.hosts)  # as when a loop starts a step on each node
    if placed_by_hand and (allocation.step is None or request.job_id or is_part):
        return request
    if allocation.step is None:
        return _outside_step(request, allocation)
    if request.standalone and sum(allocation.tasks) > 1:
        return request
    return _as_task(request, allocation, allocation.step)


def _warn_of_task_ids(request: LaunchRequest) -> None:
    """A script that knows LOCAL_RANK was written for such a launcher too."""
    if request.nproc == 1 and (request.max_nodes > 1 or number("SLURM_NTASKS", 1) == 1):
        return
    with contextlib.suppress(RequestError, OSError):  # the job's own checks report these
        found = program.resolve(
            request.command, module=request.module, no_python=request.no_python, python=request.python
        )
        for path in found.sources():
            with open(path, "rb") as file:
                text = file.read()
            if (read := re.search(rb"SLURM_(PROCID|LOCALID)", text)) and b"LOCAL_RANK" not in text:
                print(
                    f"dlaunch: warning: {path} reads {read[0].decode()}, which beside another launcher's "
                    "flags is the same in all ranks of a node. Read RANK and LOCAL_RANK, or use only "
                    "dlaunch's own options, such as --nproc, which give each rank its own",
                    file=sys.stderr,
                )


def _outside_step(request: LaunchRequest, allocation: Allocation) -> LaunchRequest | SrunStep:
    """In a batch script, or a shell from salloc or `srun --pty`."""
    allocated = len(allocation.hosts)
    fewest, most = request.nnodes or (allocated, allocated)
    if fewest > allocated and not _spans_allocations(request):
        raise wrong_node_count(request, "job", allocated)
    nodes = allocated if fewest < most else min(most, allocated)
    if nodes > 1 and request.node_rank is not None:
        raise RequestError(
            f"--node-rank would be the same on all {nodes} nodes of this Slurm job. Run:"
            + corrected(request, node_rank=None)
        )
    refuse_shared_nodes(allocation.hosts[:nodes])
    here = os.environ.get("SLURMD_NODENAME")
    stays_here = nodes == 1 and here in allocation.hosts
    tasks = [allocation.tasks[allocation.hosts.index(str(here))]] if stays_here else allocation.tasks[:nodes]
    # Other launchers pay no heed to the tasks, so their lines run as they did.
    is_bound = allocation.has_several_tasks_per_node and names_nproc(request)
    if is_bound and (request.nproc or 0) * nodes > sum(tasks):
        raise RequestError(
            f"--nproc {request.nproc} on {formatting.count(nodes, 'node')} is more than the "
            f"{formatting.count(sum(tasks), 'task')} that this Slurm job has there. "
            "Ask Slurm for more, or run:" + corrected(request, nproc=None)
        )
    is_counted = request.nproc or request.rank_per_cpu or names_nproc(request, "--nproc.*")
    by_tasks = allocation.has_several_tasks_per_node and not is_counted
    if request.nproc_by_node:
        tasks, by_tasks = list(request.nproc_by_node), True
    if unused := slurm.unused_components([str(here)] if stays_here else allocation.hosts[:nodes]):
        print(
            f"dlaunch: warning: {formatting.count(nodes, 'node')} of {allocated} leaves out {unused}. "
            f"To use all, give --nnodes {allocated}",
            file=sys.stderr,
        )
    if not stays_here:
        return plan_step(request, allocation, nodes, by_tasks=by_tasks)
    job_id = request.job_id or _job_id(request, os.urandom(3).hex())
    return replace(request, nproc=tasks[0] if by_tasks else request.nproc, job_id=job_id)


def _as_task(request: LaunchRequest, allocation: Allocation, step: int) -> LaunchRequest:
    nodes, index = len(allocation.hosts), number("SLURM_NODEID", 0)
    if index >= nodes:
        raise RequestError(f"SLURM_NODEID={index} does not fit the step's nodes, {allocation.nodelist}")
    refuse_shared_nodes(allocation.hosts)
    if not request.nnodes:
        refuse_first_component(request, allocation)
    if allocation.has_several_tasks_per_node:
        raise several_tasks(request, allocation)
    if RANKS_PER_NODE in os.environ:
        request = replace(request, nproc=counts(RANKS_PER_NODE, nodes, os.environ)[index])
    elif len(request.nproc_by_node) == nodes:
        request = replace(request, nproc=request.nproc_by_node[index])
    fewest, most = request.nnodes or (nodes, nodes)
    request = replace(request, nnodes=(fewest, most))
    if most > nodes and (_spans_allocations(request) or request.busy_port_hint):  # as torchrun would wait
        return request
    if fewest > nodes or fewest == most != nodes:
        raise wrong_node_count(request, "step", nodes)
    if not _spans_allocations(request):
        request = replace(request, started_nodes=nodes)
    if request.node_rank in (None, index) and nodes <= most:  # beyond MAX, any node may be the spare
        is_in_order = slurm.position(allocation.hosts, index) == index
        hosts = tuple(allocation.hosts) if is_in_order else ()
        request = replace(request, node_rank=index, expected_hosts=hosts)
    request = replace(request, job_id=request.job_id or _job_id(request, str(step) if step else ""))
    return _with_store(request, allocation.hosts, step) if most > 1 and not request.store else request


def _with_store(request: LaunchRequest, hosts: Sequence[str], step: int) -> LaunchRequest:
    """On the first node."""
    job, requeues = number("SLURM_JOB_ID", 0), number("SLURM_RESTART_COUNT", 0)
    ports = slurm.store_ports(job, step, requeues)
    return replace(
        request,
        store=f"tcp://{hosts[0]}:{ports[0]}",
        store_ports=PortChoice(ports, f"{job}.{step}.{requeues}/{request.job_id}"),
        serves_store="never" if slurm.position(hosts, number("SLURM_NODEID", 0)) else "always",
    )


def _spans_allocations(request: LaunchRequest) -> bool:
    """With a store and a name of its own, a job can have nodes that this allocation knows nothing of."""
    return bool(request.store and request.job_id)


def _job_id(request: LaunchRequest, part: str) -> str:
    """Launches within one Slurm job need telling apart only on a store that they could share."""
    job = number("SLURM_JOB_ID", 0)
    return f"{job}.{part}" if request.store and part else str(job)
