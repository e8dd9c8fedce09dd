"""Warnings for ranks that have to take turns on their CPUs."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from dlaunch.launcher import cgroups, formatting
from dlaunch.launcher.binding.topology import Core, describe_cpus

# With these values, a variable pins nothing.
_PINNING = {
    "GOMP_CPU_AFFINITY": (),
    "KMP_AFFINITY": ("none", "disabled"),
    "OMP_PLACES": (),
    "OMP_PROC_BIND": ("false",),
}


def pinning_variables(env: Mapping[str, str]) -> str:
    """NAME=VALUE of those that have an OpenMP library pin its process. Empty if there is none."""
    words = {name: set(env.get(name, "").lower().replace(",", " ").split()) for name in _PINNING}
    names = [name for name, own in words.items() if own and own.isdisjoint(_PINNING[name])]
    return " ".join(f"{name}={env[name]}" for name in names)


def shared_cpus(
    pinned: Sequence[frozenset[int]], unpinned: int, cores: Collection[Core], threads: int
) -> frozenset[int]:
    """CPUs onto which more ranks are pinned than they can run, while others are free. Else empty.

    `pinned` has the masks that ranks have taken for themselves. Each needs a CPU for each of its `threads`.
    """
    taken = frozenset[int]().union(*pinned)
    if sum(map(taken.isdisjoint, cores)) > unpinned:
        for mask, count in sorted(Counter(pinned).items(), key=lambda item: min(item[0])):
            own_cores = sum(not mask.isdisjoint(core) for core in cores)
            if count > 1 and (count > own_cores > 0 or count * threads > len(mask)):
                return mask
    return frozenset()


def pinned_together(cpus: Collection[int], variables: str, bind: str) -> str:
    cause = (
        f"With {variables}, OpenMP chooses the same ones in every rank: unset that"
        if variables
        else "The script, a library or a wrapper such as taskset has done that: have it choose by LOCAL_RANK"
    )
    lists_cpus = re.search(r"^GOMP_|[{\[]", variables)  # the same for all ranks, however they are bound
    other = "" if bind == "cores" or lists_cpus else ", or use --bind cores"
    return (
        f"warning: several ranks are pinned onto the same cores ({describe_cpus(cpus)}) while others are "
        f"free, so they take turns. {cause}{other}"
    )


def outnumbered(ranks: int, usable: int) -> str:
    allowed, present = cgroups.allowed_cpus(), os.cpu_count() or 1
    if usable < allowed:
        cause = (
            f"The control group's quota is {cgroups.cpu_quota():g} of them: raise the container's CPU limit"
        )
    elif allowed >= present:
        cause = "The machine has no more: use more nodes"
    elif "SLURM_JOB_ID" in os.environ:
        cause = f"Slurm gives this node's task {allowed} of {present}: ask for more with --cpus-per-task"
    else:
        cause = f"dlaunch was started with a mask or a cpuset of {allowed} of the {present}: widen it"
    return (
        f"warning: {ranks} ranks share {formatting.count(usable, 'usable CPU')}, so they mostly wait for "
        f"their turn. {cause}, or start fewer ranks"
    )
