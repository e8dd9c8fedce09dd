"""Forms every group, torch's too, and chooses its host engine."""

from __future__ import annotations

import hashlib
import os
from collections import Counter

from dlaunch.collectives.bootstrap.unified import GroupSpec
from dlaunch.collectives.context import RankContext
from dlaunch.collectives.device_engines import DeviceEngines
from dlaunch.collectives.engines.engine import Engine, SoloEngine
from dlaunch.collectives.group import Group
from dlaunch.collectives.topology import Topology

_ID_BYTES = 16

# How often each group has formed, so that one made again does not get its old id. A failed try does not
# count: the ranks that had not come yet know nothing of it.
_generations: Counter[tuple[tuple[int, ...], int | str]] = Counter()
# The job's ranks that see this one's /dev/shm. Empty until a group of all ranks has found that out.
_same_machine: set[int] = set()


def form_group(
    context: RankContext,
    ranks: tuple[int, ...],
    ring: int | str,
    timeout: float,
    *,
    world: Group | None = None,
    once: bool = False,
) -> Group:
    """Called by the members alone. `ring` keeps groups of the same ranks apart; `once` says that it is new.

    MPI's communicator is made from that of `world`, or else from MPI_COMM_WORLD.
    """
    key = ranks, ring
    name = hashlib.sha256(repr((key, _generations[key])).encode()).hexdigest()[:32]
    host: Engine
    if len(ranks) == 1:
        host, mpi, topology = SoloEngine(), None, Topology((0,))
    else:
        context.join(timeout)
        # The id comes first: waiting for it has a deadline and names the absent, unlike MPI's own start.
        group_id = context.share_id(GroupSpec(f"mpi/{name}", ranks, timeout), lambda: os.urandom(_ID_BYTES))
        host = mpi = ((world and world.mpi) or context.start_mpi(timeout)).subgroup(ranks, group_id)
        topology = context.topology.subgroup(ranks)
        # Every member decides alike. Nodes may share a machine, so only a probe can rule that out.
        if topology.on_one_node or not _same_machine or _same_machine.issuperset(ranks):
            from dlaunch.collectives.engines.shm.attach import try_shared_memory  # it needs MPI running

            shm, seen = try_shared_memory(mpi, context.shm_prefix + group_id.hex(), context.rank)
            host = shm or mpi
            if len(ranks) == context.size and not _same_machine:
                _same_machine.update([context.rank, *(ranks[rank] for rank in seen)])
    if not once:
        _generations[key] += 1
    devices = DeviceEngines(context, ranks, name, timeout)
    return Group(host, mpi, devices, ranks, topology, name, context.rank, context.checked and len(ranks) > 1)
