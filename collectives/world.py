"""`dlaunch.init()`.

The launcher imports this module before it forks the ranks. Importing it must therefore read no variable,
open nothing, and leave MPI, torch and Paddle alone.
"""

from __future__ import annotations

import atexit
import os
import threading

from dlaunch.collectives.arguments import seconds
from dlaunch.collectives.arrays import numpy_arrays  # noqa: F401 (once for all ranks, not in each)
from dlaunch.collectives.calls import complete_handles
from dlaunch.collectives.communicator import Communicator
from dlaunch.collectives.device import bind_rank
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.flags import unified_comm
from dlaunch.collectives.membership import DEFAULT_TIMEOUT, Membership
from dlaunch.collectives.progress import inside
from dlaunch.collectives.registry import Registry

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
        if _registry is None or _registry.world._unusable:
            _registry = _join(timeout)
            if _owner is None and _registry.world.size > 1:
                _owner = os.getpid()
                os.register_at_fork(after_in_child=_disown)
                atexit.register(complete_handles)  # while their memory exists; MPI ends after Python does
        return _registry.world


def _join(timeout: float) -> Registry:
    unified_comm()  # a bad value is refused in a world of one too
    membership = Membership(timeout)
    bind_rank()
    try:
        with inside("init"):
            return Registry(membership)
    except BaseException:
        membership.close()
        raise


def _disown() -> None:
    if _registry:
        _registry.disown(_FORKED)
