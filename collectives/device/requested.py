"""Which accelerators the job asked of its scheduler, as far as the scheduler's variables tell."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

# By scheduler: a variable that marks its jobs, then patterns for the name and the value of one with GPUs.
_SIGNS = (
    (
        "Slurm",
        "SLURM_JOB_ID",
        "SLURM_(GPUS(_ON_NODE|_PER_(NODE|SOCKET|TASK))?|NTASKS_PER_GPU)",
        r".*\b[1-9]\d*",
    ),
    ("Slurm", "SLURM_JOB_ID", "SLURM_(STEP|JOB)_GPUS", ".+"),  # their numbers, from 0
    ("PBS", "PBS_JOBID", "PBS_NGPUS", r"[1-9]\d*"),
    ("PBS", "PBS_JOBID", "CUDA_VISIBLE_DEVICES", "(GPU|MIG)-.+"),  # by its hook for control groups
    ("LSF", "LSB_JOBID", "LSB_EFFECTIVE_RSRCREQ", r".*\bngpus\w*=[1-9].*"),
    ("LSF", "LSB_JOBID", "CUDA_VISIBLE_DEVICES_ORIG", ".+"),
    ("Grid Engine", "JOB_ID", r"SGE_(HGR_\w*)?(gpu|GPU)\w*", ".+"),
    # Images come with `all`. The device plugin names those that the pod has been given.
    ("Kubernetes", "KUBERNETES_SERVICE_HOST", "NVIDIA_VISIBLE_DEVICES", r"(GPU-|MIG-|\d|/).*"),
)
# `gres/gpu:a100:1` in Slurm 23.11, and `gres/gpu:a100=1` since 24.05. The type and the count are optional.
_GRES = re.compile(r"gres[/:](\w+)(?::([^:=]+?))??(?:[:=]([0-9]{1,9}))?")


class Request(NamedTuple):
    scheduler: str
    evidence: str  # NAME=VALUE


class Gres(NamedTuple):
    """Some of one of Slurm's generic resources."""

    name: str
    type: str
    number: int


def request(env: Mapping[str, str]) -> Request | None:
    if any(each.name == "gpu" for each in per_task(env)):
        name = "SLURM_GPUS_PER_TASK" if env.get("SLURM_GPUS_PER_TASK") else "SLURM_TRES_PER_TASK"
        return Request("Slurm", f"{name}={env[name]}")
    for scheduler, mark, names, values in _SIGNS:
        for name in sorted(env) if mark in env else ():
            if re.fullmatch(names, name) and re.fullmatch(values, env[name]):
                return Request(scheduler, f"{name}={env[name]}")
    listing = env.get("PBS_GPUFILE", "")  # Torque makes it for every job
    if os.path.isfile(listing) and os.path.getsize(listing):
        return Request("PBS", f"PBS_GPUFILE={listing}")
    return None


def per_task(env: Mapping[str, str]) -> list[Gres]:
    """Of --gpus-per-task and --tres-per-task. Since Slurm 23.11, both show only in the latter's variable."""
    found = _parse(env.get("SLURM_TRES_PER_TASK", "").split(","))
    if gpus := env.get("SLURM_GPUS_PER_TASK"):
        others = [each for each in found if each.name != "gpu"]
        return _parse([f"gres/gpu:{entry}" for entry in gpus.split(",")]) + others
    return found


def _parse(entries: list[str]) -> list[Gres]:
    matches = filter(None, map(_GRES.fullmatch, entries))
    found = [Gres(match[1], match[2] or "", int(match[3] or 1)) for match in matches]
    return [each for each in found if each.number]


def are_tasks_own(visible: int, tasks: int, env: Mapping[str, str], *, is_masked: bool) -> bool:
    """Whether the GPUs that a task of srun sees are its alone, among so many tasks on its node."""
    asked = sum(each.number for each in per_task(env) if each.name == "gpu")
    if visible == asked:
        return True
    if (of_step := env.get("SLURM_GPUS_ON_NODE", "")).isdecimal():
        return visible * tasks <= int(of_step)
    if asked:
        return visible < asked * tasks
    binding = env.get("SLURM_GPU_BIND") or env.get("SLURM_TRES_BIND", "")
    if sharers := env.get("SLURM_NTASKS_PER_GPU") or binding.partition("single:")[2]:
        return visible == 1 and sharers == "1"
    return visible == 1 and is_masked  # where Slurm hands out no GPUs, a wrapper often does
