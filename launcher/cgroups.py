"""The limits and counters of this process's control groups, version 1 or 2."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator

from dlaunch.collectives.environment import read_kernel_file


def allowed_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cpus() -> int:
    """The CPUs that we may run on, and may also keep busy under a quota."""
    cpus, quota = allowed_cpus(), cpu_quota()
    return max(1, min(cpus, math.floor(quota))) if quota else cpus


def cpu_quota() -> float | None:
    quotas = []
    for folder in folders("cpu"):
        words = read_kernel_file(folder, "cpu.max").split() or [
            read_kernel_file(folder, "cpu.cfs_quota_us"),
            read_kernel_file(folder, "cpu.cfs_period_us"),
        ]
        if all(word.isdigit() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def folders(controller: str, proc: str = "/proc/self") -> Iterator[str]:
    """Our group's folder for that controller, then each ancestor's: any of them may hold the limit."""
    groups = {}
    for line in read_kernel_file(proc, "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), path))
    for line in read_kernel_file(proc, "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        kind, *_, options = system.split()
        if kind == "cgroup" and controller in options.split(","):
            group = groups.get(controller)
        else:
            group = groups.get("") if kind == "cgroup2" and controller not in groups else None
        if group is None:
            continue
        root, point = mount.split()[3:5]
        below = os.path.relpath(group, root)
        parts = [] if below.startswith(".") else below.split("/")
        for depth in range(len(parts), -1, -1):
            yield os.path.join(point, *parts[:depth])
        return
