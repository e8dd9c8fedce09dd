"""How Slurm's variables number steps, and count tasks or CPUs on each node."""

from __future__ import annotations

import re

from dlaunch.collectives.external.slurm_hostlist import MAX_NAMES

# From here up, step ids stand for the batch script, salloc's shell and the like.
FIRST_SPECIAL_STEP = 0xFFFFFFF0


def parse_counts(text: str) -> list[int]:
    """A number for each node, from the form `2(x3),1`. Empty if the text is not in that form."""
    found: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"([1-9][0-9]{0,8})(?:\(x([0-9]{1,8})\))?", part)
        if match is None or len(found) + int(match[2] or 1) > MAX_NAMES:
            return []
        found += [int(match[1])] * int(match[2] or 1)
    return found
