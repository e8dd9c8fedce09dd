"""In a pod of an Indexed Job, the completion index is the node rank."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from dlaunch.launcher.config.job import MAX_NODES
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError


def resolve(request: LaunchRequest) -> LaunchRequest:
    nodes = request.max_nodes
    text = os.environ["JOB_COMPLETION_INDEX"]
    # Pods that each run a job of one node are a sweep, and the index is the script's business.
    if not 1 < nodes <= MAX_NODES or request.node_rank is not None or not text:
        return request
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise RequestError(f"cannot read JOB_COMPLETION_INDEX={text}: expected a number; or give --node-rank")
    if (index := int(text)) >= nodes:
        raise RequestError(
            f"JOB_COMPLETION_INDEX={index} does not fit --nnodes {nodes}: "
            "give the Job's completions, its parallelism and --nnodes the same number"
        )
    job, _, own = os.uname().nodename.partition(".")[0].rpartition("-")
    if job and own == text:  # Kubernetes names the pods' hosts JOB-INDEX
        request = replace(request, expected_hosts=tuple(f"{job}-{rank}" for rank in range(nodes)))
    return replace(request, node_rank=index)
