"""In a pod of an Indexed Job, the completion index is the node rank."""

from __future__ import annotations

import os
import re
from typing import Any

from dlaunch.launcher.config.job import MAX_NODES
from dlaunch.launcher.errors import UsageError


def adapt(values: dict[str, Any]) -> dict[str, Any]:
    values = dict(values)
    _, nodes = values["nnodes"] or (1, 1)
    text = os.environ["JOB_COMPLETION_INDEX"]
    # Pods that each run a job of one node are a sweep, and the index is the script's business.
    if not 1 < nodes <= MAX_NODES or values["node_rank"] is not None or not text:
        return values
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise UsageError(f"cannot read JOB_COMPLETION_INDEX={text}: expected a number; or give --node-rank")
    if (index := int(text)) >= nodes:
        raise UsageError(
            f"JOB_COMPLETION_INDEX={index} does not fit --nnodes {nodes}: "
            "give the Job's completions, its parallelism and --nnodes the same number"
        )
    values["node_rank"] = index
    job, _, own = os.uname().nodename.partition(".")[0].rpartition("-")
    if job and own == text:  # Kubernetes names the pods' hosts JOB-INDEX
        values["expected_hosts"] = [f"{job}-{rank}" for rank in range(nodes)]
    return values
