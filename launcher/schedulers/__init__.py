"""Slurm, PBS, LSF, Grid Engine and Kubernetes: what their variables add to a launch request."""

from __future__ import annotations

import os
from dataclasses import replace

from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.schedulers.slurm.srun import OWN_STEP
from dlaunch.launcher.schedulers.slurm.srun import SrunStep as SrunStep
from dlaunch.launcher.schedulers.slurm.srun import with_task_ids as with_task_ids

# The variables in which a scheduler lists a job's hosts, or names a file that does, by precedence.
HOST_LISTS = {
    "PBS_NODEFILE": "PBS",
    **dict.fromkeys(("LSB_MCPU_HOSTS", "LSB_DJOB_HOSTFILE", "LSB_HOSTS"), "LSF"),
    "PE_HOSTFILE": "Grid Engine",
}


def in_batch_job() -> bool:
    """Of PBS, LSF or Grid Engine. Slurm can be set up to imitate PBS's variables."""
    return not os.environ.get("SLURM_JOB_ID") and any(map(os.environ.get, HOST_LISTS))


def in_our_own_step() -> bool:
    return OWN_STEP in os.environ


def can_place_store(request: LaunchRequest) -> bool:
    """Whether the nodes can meet without being told where."""
    return "SLURM_JOB_ID" in os.environ or (in_batch_job() and request.node_rank is None)


def in_this_step(request: LaunchRequest) -> LaunchRequest:
    """What holds even for a launch that stays on this node."""
    # Slurm signals a task's descendants too, unless it tracks them by process group.
    return replace(request, signals_reach_ranks="SLURM_JOB_ID" in os.environ)


def resolve(request: LaunchRequest) -> LaunchRequest | SrunStep:
    """The request for this node's agent, or the step that must first start an agent on each node."""
    request = in_this_step(request)
    if in_batch_job():
        from dlaunch.launcher.schedulers import batch

        request = batch.resolve(request)
    if request.lists_hosts:
        return request
    if request.sync:
        raise RequestError(_sync_needs_hosts())
    if "SLURM_JOB_ID" in os.environ:
        from dlaunch.launcher.schedulers.slurm import placement

        resolved = placement.resolve(request)
        if isinstance(resolved, SrunStep):
            return resolved
        request = resolved
    if "JOB_COMPLETION_INDEX" in os.environ:
        from dlaunch.launcher.schedulers import kubernetes

        request = kubernetes.resolve(request)
    return request


def _sync_needs_hosts() -> str:
    without = "unset DLAUNCH_SYNC" if os.environ.get("DLAUNCH_SYNC") else "leave it out"
    if "SLURM_JOB_ID" in os.environ:
        return f"--sync works over ssh, not under Slurm's srun: {without}, and start from a shared folder"
    return f"--sync sends this folder to the hosts of --hosts or --hostfile; name some, or {without}"
