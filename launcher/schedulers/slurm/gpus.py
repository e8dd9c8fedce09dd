"""Giving each agent all that the Slurm job has on its node, where the job asked for it in other terms.

A step that names no GPUs inherits the job's request, which for one task on each node is often the wrong one.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence

from dlaunch.collectives.device.requested import Gres, per_task
from dlaunch.collectives.environment import PREFIX

# srun would read these as the step's request. They are set again for the ranks, whose scripts read them.
_REQUESTS = (
    *("SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPUS_PER_TASK"),
    *("SLURM_GPUS", "SLURM_GPUS_PER_SOCKET", "SLURM_CPUS_PER_GPU", "SLURM_MEM_PER_GPU"),
)
# By how they begin. These would place or bind an agent as if it were one rank.
_PLACING = (
    *("SRUN_CPUS_PER_TASK", "SLURM_NTASKS_PER_", "SLURM_CPU_BIND", "SLURM_GPU_BIND", "SLURM_TRES_BIND"),
    *("SLURM_DISTRIBUTION", "SLURM_EXACT", "SLURM_EXCLUSIVE", "SLURM_PTY_"),
)
_COMPONENT = re.compile(r"(_(HET|PACK)_GROUP_[0-9]+)?$")  # the end of a name, in a heterogeneous job
_WITHHELD = PREFIX + "SLURM_REQUESTS"  # with this prefix, no rank inherits it
# Slurm does not count a step's GPUs by socket, and gives one that asks so all the job's on each node. No
# other request does that where the nodes' shares are unknown, or differ. As an option, it draws a warning.
_ALL_GPUS = "SLURM_GPUS_PER_SOCKET"


def step_environment() -> dict[str, str]:
    """For an srun that starts one agent on each node, with the options of `of_tasks`."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_PLACING)}
    withheld = {name: env.pop(name) for name in list(env) if _COMPONENT.sub("", name) in _REQUESTS}
    return {**env, _WITHHELD: json.dumps(withheld), **_settings()}


def restore_requests() -> None:
    """In an agent, undo `step_environment`."""
    if withheld := os.environ.pop(_WITHHELD, None):
        for name in [name for name in os.environ if name.startswith(_ALL_GPUS)]:
            del os.environ[name]
        os.environ.update(json.loads(withheld))


def as_typed(srun: Sequence[str]) -> list[str]:
    """Such an srun as a line for the job's script, which sets what matters of `step_environment`."""
    names = (*_REQUESTS, "SLURM_NTASKS_PER_GPU", "SLURM_GPU_BIND", "SLURM_TRES_BIND")
    settings = _settings()
    words = [word for name in names if name in os.environ and name not in settings for word in ("-u", name)]
    words += map("=".join, settings.items())
    return ["env", *words, *srun] if settings or per_task(os.environ) else list(srun)


def of_tasks(tasks: int, variables: Mapping[str, str]) -> list[str]:
    """srun's options for the GPUs, and other generic resources, of so many of the job's tasks on a node."""
    wanted = per_task(variables)
    gpus = ",".join(_times(each, tasks) for each in wanted if each.name == "gpu")
    others = ",".join(f"{each.name}:{_times(each, tasks)}" for each in wanted if each.name != "gpu")
    return [f"--{name}={value}" for name, value in (("gpus-per-node", gpus), ("gres", others)) if value]


def _times(gres: Gres, tasks: int) -> str:
    return f"{gres.type}{gres.type and ':'}{gres.number * tasks}"


def _settings() -> dict[str, str]:
    components: dict[str, dict[str, str]] = {}
    for name, value in os.environ.items():
        usual = _COMPONENT.sub("", name)
        components.setdefault(name.removeprefix(usual), {})[usual] = value
    return {_ALL_GPUS + end: "1" for end, variables in components.items() if _has_only_a_total(variables)}


def _has_only_a_total(variables: Mapping[str, str]) -> bool:
    """A step inherits the total of --gpus, which it may fail to divide, and nothing of --ntasks-per-gpu."""
    if variables.get("SLURM_GPUS_PER_NODE") or any(each.name == "gpu" for each in per_task(variables)):
        return False
    totals = (variables.get(name, "") for name in ("SLURM_GPUS", "SLURM_NTASKS_PER_GPU", _ALL_GPUS))
    return any(text.rpartition(":")[2].strip("0") for text in totals)
