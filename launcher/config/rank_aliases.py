"""A rank's place under the names that srun, Open MPI and DeepSpeed give it, for scripts written for them."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import TYPE_CHECKING

from dlaunch.collectives.slurm import parse_counts

if TYPE_CHECKING:
    from dlaunch.launcher.rendezvous.messages import Assignment

SRUN, OPEN_MPI, DEEPSPEED = "srun", "open-mpi", "deepspeed"
NAMES = (
    *("CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE"),
    *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "NODE_RANK")),
    *(f"SLURM_{name}" for name in ("PROCID", "LOCALID", "NODEID", "GTIDS", "NTASKS", "NPROCS", "NNODES")),
    *(
        f"SLURM_{name}"
        for name in ("TASKS_PER_NODE", "NTASKS_PER_NODE", "STEP_NUM_TASKS", "STEP_TASKS_PER_NODE")
    ),
)


def variables(
    launchers: Collection[str], assignment: Assignment, local_rank: int, nproc: int
) -> dict[str, str]:
    rank, size = assignment.first_rank + local_rank, assignment.world_size
    env: dict[str, object] = {}
    if OPEN_MPI in launchers:
        numbers = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": nproc}
        numbers["NODE_RANK"] = local_rank  # its rank among the host's processes, and not the host's
        env |= {f"OMPI_COMM_WORLD_{name}": number for name, number in numbers.items()}
    if DEEPSPEED in launchers:
        env |= {"CROSS_RANK": assignment.node_rank, "CROSS_SIZE": assignment.nnodes, "LOCAL_SIZE": nproc}
    if SRUN in launchers:
        env |= {"SLURM_PROCID": rank, "SLURM_LOCALID": local_rank, "SLURM_NODEID": assignment.node_rank}
        env["SLURM_GTIDS"] = ",".join(map(str, range(assignment.first_rank, assignment.first_rank + nproc)))
        env |= _srun_counts(assignment)
    return {name: str(value) for name, value in env.items()}


def _srun_counts(assignment: Assignment) -> dict[str, object]:
    size, layout = assignment.world_size, assignment.layout
    tasks = ",".join(f"{each}(x{nodes})" if nodes > 1 else str(each) for nodes, each in layout)
    env: dict[str, object] = {
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), size),
        "SLURM_NNODES": assignment.nnodes,
        "SLURM_TASKS_PER_NODE": tasks,
        "SLURM_NTASKS_PER_NODE": (most := max(each for _, each in layout)),
    }
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        env |= {"SLURM_STEP_NUM_TASKS": size, "SLURM_STEP_TASKS_PER_NODE": tasks}
    # An srun within a rank takes these counts for its own request, which the job's CPUs must not refuse.
    if most > min(parse_counts(os.environ.get("SLURM_JOB_CPUS_PER_NODE", "")), default=most):
        env["SLURM_OVERCOMMIT"] = 1
    return env
