"""`dlaunch.init()`.

The launcher imports this module before it forks the ranks. Importing it must therefore read no variable,
open nothing, and leave MPI, torch and Paddle alone.
"""

from __future__ import annotations

import os
import sys
import threading

from dlaunch.collectives.arguments import seconds
from dlaunch.collectives.arrays import numpy_arrays  # noqa: F401 (once for all ranks, not in each)
from dlaunch.collectives.communicator import Communicator, Registry
from dlaunch.collectives.context import DEFAULT_TIMEOUT, RankContext
from dlaunch.collectives.device import bind_rank, rank_notice
from dlaunch.collectives.engines.mpi_loading import refuse_in_child
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.flags import unified_comm
from dlaunch.collectives.group import complete_handles, group_of
from dlaunch.collectives.progress import inside
from dlaunch.collectives.shutdown import ExitStage, at_exit

_FORKED = "a communicator works only in the rank's own process, not in a child forked from it"

_lock = threading.Lock()
_registry: Registry | None = None
_owner: int | None = None  # the process that has joined a world of several ranks


def init(*, timeout: float = DEFAULT_TIMEOUT) -> Communicator:
    """The communicator of all the job's ranks: the same object each time, until it is closed.

    The launcher may be dlaunch, torchrun, mpiexec, srun or Paddle's. Outside any it is a world of one.
    `timeout` is how many seconds the members of the world, and of each later group, wait for one another to
    ask for it; the call that forms the world sets it.
    """
    global _registry, _owner
    timeout = seconds(timeout, "timeout")
    if _owner not in (None, os.getpid()):
        raise UsageError(_FORKED)
    with _lock:
        if _registry is None or group_of(_registry.world).unusable:
            _registry = _join(timeout)
            if _owner is None and _registry.world.size > 1:
                _owner = os.getpid()
                os.register_at_fork(after_in_child=_disable)
                at_exit(ExitStage.WORK, complete_handles)  # while their memory exists
        return _registry.world


def _join(timeout: float) -> Registry:
    unified_comm()  # a bad value is refused in a world of one too
    context = RankContext()
    refuse_in_child("dlaunch.init()", context.size)
    context.join(timeout)
    device = bind_rank()
    try:
        # Some launchers show only rank 0's output, so the others wait for it before they would speak.
        notice = "" if _registry else rank_notice.notice(device)
        if context.rank == 0:
            _say_once(notice, context)
        with inside("init"):
            registry = Registry(context, timeout)
        if context.rank > 0:
            _say_once(notice, context)
        return registry
    except BaseException:
        context.close()
        raise


def _say_once(notice: str, context: RankContext) -> None:
    if notice and context.is_first("cpu-notice"):
        print(f"dlaunch: {notice}", file=sys.stderr, flush=True)


def _disable() -> None:
    if _registry:
        _registry.disable(_FORKED)
