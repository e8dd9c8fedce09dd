"""Forms every group, torch's too, and chooses its host engine."""

from __future__ import annotations

import hashlib
import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from dlaunch.collectives.bootstrap.unified import GroupSpec
from dlaunch.collectives.context import RankContext
from dlaunch.collectives.device_engines import DeviceEngines
from dlaunch.collectives.engines.engine import Engine, SoloEngine
from dlaunch.collectives.group import Group
from dlaunch.collectives.topology import Topology

if TYPE_CHECKING:
    from dlaunch.collectives.engines.mpi import MPIEngine

T = TypeVar("T")

_ID_BYTES = 16

# How often each group has formed, so that one made again does not get its old id. A failed try does not
# count: the ranks that had not come yet know nothing of it.
_generations: Counter[tuple[tuple[int, ...], int | str]] = Counter()
# The machine of each of the job's ranks. Empty until a group of all ranks has found that out.
_machines: dict[int, int] = {}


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
    if len(ranks) == 1:
        devices = DeviceEngines(context, ranks, name, timeout)
        return Group(SoloEngine(), None, devices, ranks, Topology((0,)), name, context.rank)
    context.join(timeout)
    # The id comes first: waiting for it has a deadline and names the absent, unlike MPI's own start.
    group_id = context.share_id(GroupSpec(f"mpi/{name}", ranks, timeout), lambda: os.urandom(_ID_BYTES))
    parent = (world and world.mpi) or context.start_mpi(timeout)

    def connect() -> Group:
        mpi, topology = parent.subgroup(ranks, group_id), context.topology.subgroup(ranks)
        host = _host_engine(context, mpi, ranks, context.shm_prefix + group_id.hex())
        if not once:
            _generations[key] += 1
        devices = DeviceEngines(context, ranks, name, timeout, mpi.device_fault)
        return Group(host, mpi, devices, ranks, topology, name, context.rank, context.checked)

    return uninterrupted(connect, Group.abort)


def uninterrupted(form: Callable[[], T], give_up: Callable[[T], object] = lambda _: None) -> T:
    """For steps in which the peers block where no abort can reach them. MPI must be running.

    They run on a thread, since signal handlers do not. If one raises meanwhile, they are finished first,
    and `give_up` gets their result.
    """
    from dlaunch.collectives.engines.mpi import allows_threads

    if threading.current_thread() is not threading.main_thread() or not allows_threads():
        return form()
    turn, results, errors = threading.Lock(), list[T](), list[Exception]()

    def form_once() -> None:
        with turn:
            try:
                if not results and not errors:
                    results.append(form())
            except Exception as error:
                errors.append(error)

    try:
        thread = threading.Thread(target=form_once, name="dlaunch-group", daemon=True)
        thread.start()
        thread.join()
        if errors:
            raise errors[0]
        return results[0]
    except BaseException:
        form_once()  # whether or not the thread has begun
        for result in results:
            give_up(result)
        raise


def _host_engine(context: RankContext, mpi: MPIEngine, ranks: tuple[int, ...], shm_name: str) -> Engine:
    # These need MPI running.
    from dlaunch.collectives.engines.agreement import AgreeingEngine
    from dlaunch.collectives.engines.shm.attach import try_shared_memory, without_sharing

    # Every member decides alike. Nodes may share a machine, so only a probe can rule that out.
    if _machines and len({_machines[rank] for rank in ranks}) == len(ranks):
        engine = without_sharing(mpi, context.rank)
    else:
        engine, machines = try_shared_memory(mpi, shm_name, context.rank)
        if engine and len(ranks) == context.size and not _machines:
            _machines.update(zip(ranks, machines, strict=True))
    return engine or AgreeingEngine(mpi, context.rank)
