"""What Slurm's variables say of the nodes that this process may use, and of its own part among them."""

from __future__ import annotations

import os
import re

from dlaunch.collectives.environment import PREFIX
from dlaunch.collectives.slurm import FIRST_SPECIAL_STEP, expand, parse_counts
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.frozen import dataclass

# Carries `-usize SYSTEM` to the agents, since their own step has one task on each node.
UNIVERSE_SIZE = PREFIX + "SLURM_UNIVERSE_SIZE"


@dataclass(frozen=True)
class Allocation:
    nodelist: str
    hosts: list[str]
    tasks: list[int]  # on each host; all 1 unless the user asked for more
    step: int | None  # set if srun started this command on each of the hosts

    @property
    def has_several_tasks_per_node(self) -> bool:
        return max(self.tasks) > 1


def read_allocation() -> Allocation | None:
    """None where only the job's id is known, as in an ssh login that Slurm has adopted."""
    step = number("SLURM_STEP_ID", FIRST_SPECIAL_STEP)
    in_step = step < FIRST_SPECIAL_STEP and "SLURM_STEP_NODELIST" in os.environ
    hosts_name = "SLURM_STEP_NODELIST" if in_step else "SLURM_JOB_NODELIST"
    if not (nodelist := os.environ.get(hosts_name)):
        return None
    try:
        hosts = expand(nodelist)
    except ValueError as error:
        raise RequestError(f"cannot read {hosts_name}={nodelist}: {error}") from None
    if in_step:
        tasks = counts("SLURM_STEP_TASKS_PER_NODE", len(hosts))
    elif "SLURM_NTASKS" in os.environ or "SLURM_NTASKS_PER_NODE" in os.environ:
        tasks = counts("SLURM_TASKS_PER_NODE", len(hosts))
    else:  # nobody asked for tasks, and SLURM_TASKS_PER_NODE merely counts CPUs
        tasks = [1] * len(hosts)
    return Allocation(nodelist, hosts, tasks, step if in_step and not _typed_in_a_shell() else None)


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


def counts(name: str, nodes: int) -> list[int]:
    """A number for each node, from the form `2(x3),1`. They are 1 if the variable is not set."""
    if not (text := os.environ.get(name)):
        return [1] * nodes
    found = parse_counts(text)
    if len(found) != nodes:
        raise RequestError(f"cannot read {name}={text}: expected counts such as 2(x3),1 for {nodes} nodes")
    return found
