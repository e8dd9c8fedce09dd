"""Reading Slurm's variables, for the launcher and for ranks that srun started."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

MAX_NAMES = 65536
_LONGEST_NAME = 255
_ENTRY = re.compile(r"((?:[^\[\],]|\[[^\[\]]*\])*)(,|\Z)")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_OF_COMPONENT = re.compile(r"(SLURM_\w+)_(?:HET|PACK)_GROUP_([0-9]{1,3})")  # srun's own jobs have only PACK
_TOO_MANY = f"it stands for more than {MAX_NAMES} hosts"
# From here up, step ids stand for the batch script, salloc's shell and the like.
FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Below the kernel's ephemeral ports, and below 29400 and 29500, which launchers use by default.
_FIRST_PORT, _PORTS = 15000, 13999
# The number of ports is prime, and these strides keep neighbouring jobs and their steps far apart.
_JOB_STRIDE, _REQUEUE_STRIDE = 8652, 3001
_CHOICES, _CHOICE_STRIDE = 6, 2311  # spread over the range, in case a block of ports is in use


def parse_counts(text: str) -> list[int]:
    """A number for each node, from the form `2(x3),1`. Empty if the text is not in that form."""
    found: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"([1-9][0-9]{0,8})(?:\(x([0-9]{1,8})\))?", part)
        if match is None or len(found) + int(match[2] or 1) > MAX_NAMES:
            return []
        found += [int(match[1])] * int(match[2] or 1)
    return found


def store_port(job: int, step: int, requeues: int) -> int:
    """The port at which the tasks of a step find one another, which each works out for itself."""
    return _FIRST_PORT + (job * _JOB_STRIDE + requeues * _REQUEUE_STRIDE + step) % _PORTS


def store_ports(job: int, step: int, requeues: int) -> tuple[int, ...]:
    """That one, and those that stand in for it, in order, if it is taken."""
    return tuple(store_port(job, step + choice * _CHOICE_STRIDE, requeues) for choice in range(_CHOICES))


def position(hosts: Sequence[str], node_id: int) -> int:
    """Of this node in the step's lists. A heterogeneous step sorts them, but numbers nodes by component."""
    here = os.environ.get("SLURMD_NODENAME", "")
    return hosts.index(here) if here in hosts and here not in hosts[node_id : node_id + 1] else node_id


def component_count() -> int:
    """0 unless the job is heterogeneous."""
    size, job = os.environ.get("SLURM_HET_SIZE", ""), os.environ.get("SLURM_JOB_ID")
    # A job that was submitted from within a heterogeneous one inherits that one's variables.
    is_own = _by_component().get(0, {}).get("SLURM_JOB_ID", job) == job
    return int(size) if size.isdecimal() and is_own else 0


def components() -> list[Mapping[str, str]]:
    """The variables of each one whose nodes are known, under their usual names."""
    count, found = component_count(), sorted(_by_component().items())
    return [each for group, each in found if group < count and "SLURM_JOB_NODELIST" in each]


def _by_component() -> dict[int, dict[str, str]]:
    found: dict[int, dict[str, str]] = {}
    for name, value in os.environ.items():
        if match := _OF_COMPONENT.fullmatch(name):
            found.setdefault(int(match[2]), {})[match[1]] = value
    return found


def unused_components(hosts: Iterable[str]) -> str:
    """Says which of them have none of these hosts. Empty if there is none such."""
    used = set(hosts)
    lists = [each["SLURM_JOB_NODELIST"] for each in components()]
    unused = [f"{group} ({names})" for group, names in enumerate(lists) if used.isdisjoint(expand(names))]
    if not unused:
        return ""
    return f"component{'s' * (len(unused) > 1)} {', '.join(unused)} of this heterogeneous Slurm job"


@functools.cache  # once, however many worlds the process makes
def warn_of_step_in_part() -> None:
    """Unless told otherwise, srun starts tasks on the first component alone."""
    if os.environ.get("SLURM_PROCID") != "0":
        return
    with contextlib.suppress(ValueError):  # whoever needs a list says what is wrong with it
        if unused := unused_components(expand(os.environ.get("SLURM_STEP_NODELIST", ""))):
            print(
                f"dlaunch: warning: this step has no task on {unused}. "
                f"To use all, give srun --het-group=0-{len(components()) - 1}",
                file=sys.stderr,
            )


def expand(text: str) -> list[str]:
    """The hosts of `n[01-04,7],gpu[1-2]x[1-2]` in order, with repeats. A ValueError says what is wrong."""
    names: list[str] = []
    position, comma = 0, ","
    while comma:
        match = _ENTRY.match(text, position)
        if match is None:
            raise ValueError("its brackets do not pair up")
        names += _expand_entry(match[1].strip(), MAX_NAMES - len(names))
        position, comma = match.end(), match[2]
    return names


def _expand_entry(entry: str, limit: int) -> list[str]:
    if not entry:
        raise ValueError("it has an empty name")
    names = [""]
    for index, part in enumerate(re.split(r"[\[\]]", entry)):
        endings = _numbers(part) if index % 2 else [part]
        if len(names) * len(endings) > limit:
            raise ValueError(_TOO_MANY)
        if len(names[-1]) + len(endings[-1]) > _LONGEST_NAME:
            raise ValueError(f"it has a name of more than {_LONGEST_NAME} characters")
        names = [name + ending for name in names for ending in endings]
    return names


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = _RANGE.fullmatch(part.strip())
        if match is None:
            raise ValueError(f"{part!r} in its brackets is not a number or a range such as 01-04")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ValueError(f"its range {part} runs backwards")
        if len(numbers) + last - first >= MAX_NAMES:
            raise ValueError(_TOO_MANY)
        numbers += (str(number).zfill(len(match[1])) for number in range(first, last + 1))
    return numbers
