"""What Slurm's variables say of the nodes that this process may use, and of its own part among them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import field

from dlaunch.collectives.environment import PREFIX
from dlaunch.collectives.slurm import FIRST_SPECIAL_STEP, component_count, components, expand, parse_counts
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.frozen import dataclass

# Carries `-usize SYSTEM` to the agents, since their own step has one task on each node.
UNIVERSE_SIZE = PREFIX + "SLURM_UNIVERSE_SIZE"


@dataclass(frozen=True)
class Allocation:
    nodelist: str
    hosts: list[str]  # by SLURM_NODEID
    tasks: list[int]  # on each host; all 1 unless the user asked for more
    step: int | None  # set if srun started this command on each of the hosts
    variables: Mapping[str, str] = field(repr=False)  # those that describe these hosts
    components: tuple[Allocation, ...] = ()  # if the job is heterogeneous, and this is no step of it

    @property
    def has_several_tasks_per_node(self) -> bool:
        return max(self.tasks) > 1


def read_allocation() -> Allocation | None:
    """None where only the job's id is known, as in an ssh login that Slurm has adopted."""
    step = number("SLURM_STEP_ID", FIRST_SPECIAL_STEP)
    in_step = step < FIRST_SPECIAL_STEP and "SLURM_STEP_NODELIST" in os.environ
    parts = tuple(map(_of_job, components()))
    if in_step and not (parts and _typed_in_a_shell()):
        return _of_step(step, parts) if os.environ["SLURM_STEP_NODELIST"] else None
    if len(parts) < (count := component_count()):
        raise RequestError(
            f"this heterogeneous Slurm job has {count} components, but SLURM_JOB_NODELIST_HET_GROUP_n names "
            f"the nodes of {len(parts)}. Keep Slurm's variables; or, to use the first component alone, unset "
            "SLURM_HET_SIZE"
        )
    if not parts:
        return _of_job(os.environ) if os.environ.get("SLURM_JOB_NODELIST") else None
    return Allocation(
        ",".join(part.nodelist for part in parts),
        [host for part in parts for host in part.hosts],
        [count for part in parts for count in part.tasks],
        None,
        os.environ,
        parts,
    )


def _of_job(variables: Mapping[str, str]) -> Allocation:
    hosts = _hosts("SLURM_JOB_NODELIST", variables)
    if "SLURM_NTASKS" in variables or "SLURM_NTASKS_PER_NODE" in variables:
        tasks = counts("SLURM_TASKS_PER_NODE", len(hosts), variables)
    else:  # nobody asked for tasks, and SLURM_TASKS_PER_NODE merely counts CPUs
        tasks = [1] * len(hosts)
    return Allocation(variables["SLURM_JOB_NODELIST"], hosts, tasks, None, variables)


def _of_step(step: int, parts: Sequence[Allocation]) -> Allocation:
    hosts = _hosts("SLURM_STEP_NODELIST", os.environ)
    tasks = counts("SLURM_STEP_TASKS_PER_NODE", len(hosts), os.environ)
    # Slurm sorts these lists by name, but numbers the nodes by component.
    groups = {host: group for group, part in enumerate(parts) for host in part.hosts}
    order = sorted(range(len(hosts)), key=lambda index: groups.get(hosts[index], 0))
    return Allocation(
        os.environ["SLURM_STEP_NODELIST"],
        [hosts[index] for index in order],
        [tasks[index] for index in order],
        None if _typed_in_a_shell() else step,
        os.environ,
    )


def _hosts(name: str, variables: Mapping[str, str]) -> list[str]:
    try:
        return expand(nodelist := variables.get(name, ""))
    except ValueError as error:
        raise RequestError(f"cannot read {name}={nodelist}: {error}") from None


def _typed_in_a_shell() -> bool:
    """Under `srun --pty bash`. Only an interactive shell takes its commands out of the task's group."""
    first_task = "SLURM_PTY_PORT" in os.environ and number("SLURM_PROCID", 0) == 0
    return first_task and os.getpgrp() != number("SLURM_TASK_PID", 0)


def number(name: str, default: int) -> int:
    if not (text := os.environ.get(name)):
        return default
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise RequestError(f"cannot read {name}={text}: expected a number")
    return int(text)


def counts(name: str, nodes: int, variables: Mapping[str, str]) -> list[int]:
    """A number for each node, from the form `2(x3),1`. They are 1 if the variable is not set."""
    if not (text := variables.get(name)):
        return [1] * nodes
    found = parse_counts(text)
    if len(found) != nodes:
        raise RequestError(f"cannot read {name}={text}: expected counts such as 2(x3),1 for {nodes} nodes")
    return found
