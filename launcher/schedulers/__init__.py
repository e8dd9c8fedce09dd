"""Slurm and Kubernetes: what their variables add to a launch request."""

from __future__ import annotations

import os
from dataclasses import replace

from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.schedulers.srun import SrunStep as SrunStep


def in_this_step(request: LaunchRequest) -> LaunchRequest:
    """What holds even for a launch that stays on this node."""
    # Slurm signals a task's descendants too, unless it tracks them by process group.
    return replace(request, signals_reach_ranks="SLURM_JOB_ID" in os.environ)


def resolve(request: LaunchRequest) -> LaunchRequest | SrunStep:
    """The request for this node's agent, or the step that must first start an agent on each node."""
    request = in_this_step(request)
    if request.lists_hosts:
        return request
    if "SLURM_JOB_ID" in os.environ:
        from dlaunch.launcher.schedulers import slurm

        resolved = slurm.resolve(request)
        if isinstance(resolved, SrunStep):
            return resolved
        request = resolved
    if "JOB_COMPLETION_INDEX" in os.environ:
        from dlaunch.launcher.schedulers import kubernetes

        request = kubernetes.resolve(request)
    return request
