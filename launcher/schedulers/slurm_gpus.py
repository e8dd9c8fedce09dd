"""Giving each agent all that the Slurm job has on its node, where the job asked for shares of a task."""

from __future__ import annotations

import os
from collections.abc import Mapping

# srun would read these as requests for each task, and give an agent the share of one rank.
_PER_TASK = (
    *("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPUS_PER_TASK"),
    *("SLURM_NTASKS_PER_", "SLURM_CPU_BIND", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_DISTRIBUTION"),
    *("SLURM_EXACT", "SLURM_EXCLUSIVE", "SLURM_PTY_"),
)


def step_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_PER_TASK)}


def of_tasks(tasks: int, variables: Mapping[str, str]) -> list[str]:
    """A step that names no GPUs inherits the job's --gpus-per-task, and so gets one task's."""
    kind, colon, each = variables.get("SLURM_GPUS_PER_TASK", "").rpartition(":")
    return [f"--gpus-per-node={kind}{colon}{int(each) * tasks}"] if each.isdecimal() else []
