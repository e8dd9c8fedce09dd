"""Prints, for each pair of ranks, their nodes, whether they probed for shared memory, and their engine."""

from itertools import combinations
from unittest.mock import patch

import dlaunch
from dlaunch.collectives.group import group_of

world = dlaunch.init()
for pair in combinations(range(world.size), 2):
    if world.rank in pair:
        from dlaunch.collectives.engines.shm import attach

        with patch.object(attach, "try_shared_memory", wraps=attach.try_shared_memory) as probe:
            group = group_of(world.group(pair))
        if group.rank == 0:
            print(f"{pair} on {group.topology.nodes}: {probe.called=} {group.host.shares_memory=}")
