"""The group behind a communicator of the script's own mpi4py. Importing this module starts MPI."""

from __future__ import annotations

import os
import weakref

from mpi4py import MPI

from dlaunch.collectives import mpi_owner
from dlaunch.collectives.engines.agreement import AgreeingEngine
from dlaunch.collectives.engines.engine import SoloEngine
from dlaunch.collectives.engines.mpi import MPIEngine
from dlaunch.collectives.errors import CommunicationError, UsageError
from dlaunch.collectives.group import Group, group_of
from dlaunch.collectives.group_factory import uninterrupted
from dlaunch.collectives.operations import Operations
from dlaunch.collectives.progress import inside

_FORKED = "a communicator works only in the rank's own process, not in a child forked from it"

_groups: weakref.WeakSet[Group] = weakref.WeakSet()


def operations_on(comm: MPI.Intracomm, name: str) -> Operations:
    """For the collective `name`. The first makes a duplicate, which keeps our messages from the script's."""
    try:
        operations: Operations | None = comm.Get_attr(_KEY)  # type: ignore[assignment]
        if operations is None:
            if comm.Get_size() > 1 and mpi_owner.is_child():
                raise UsageError(_FORKED)
            with inside(name):
                operations = uninterrupted(lambda: _attach(comm), lambda made: group_of(made).abort())
    except MPI.Exception as error:
        raise CommunicationError(f"{name} failed: mpi says: {error}") from None
    return operations


def _attach(comm: MPI.Intracomm) -> Operations:
    group = Group(SoloEngine())
    if comm.Get_size() > 1:
        mpi, job_rank = MPIEngine(comm.Dup()), MPI.COMM_WORLD.Get_rank()
        mpi.begin_epoch()
        ranks = comm.Get_group()
        in_job = tuple(ranks.Translate_ranks())
        ranks.Free()
        group = Group(AgreeingEngine(mpi, job_rank), mpi, ranks=in_job, job_rank=job_rank)
        _groups.add(group)
    comm.Set_attr(_KEY, operations := Operations(group))
    return operations


def _release(_comm: MPI.Comm, _key: int, operations: Operations) -> None:
    """MPI calls this when the script frees its communicator."""
    if not (group := group_of(operations)).unusable:
        group.disable("this communicator has been freed")
        group.host.close()


def _disable_all() -> None:
    for group in _groups:
        group.disable(_FORKED)


_KEY = MPI.Comm.Create_keyval(delete_fn=_release)
os.register_at_fork(after_in_child=_disable_all)
