"""How a rank's process ends: in stages at a normal exit, or at once."""

from __future__ import annotations

import atexit
import enum
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import NoReturn

# How long an exiting rank waits for its peers.
GRACE_SECONDS = 10.0


class ExitStage(enum.IntEnum):
    """In their order. Each needs what the later ones take away."""

    WORK = 0  # finish asynchronous collectives; close torch's groups and the devices' engines
    MPI = 1  # finalize it, where mpi4py does not do so after Python has ended
    PMI = 2  # let go of the process manager


_pending: dict[Callable[[], object], ExitStage] = {}
os.register_at_fork(after_in_child=_pending.clear)  # they are the rank's to run


def at_exit(stage: ExitStage, action: Callable[[], object]) -> None:
    """Run `action` once, after all of the earlier stages.

    It has an atexit hook of its own, so that it also precedes those of the frameworks that are loaded by now.
    """
    if action not in _pending:
        _pending[action] = stage
        atexit.register(_run, stage, action)


def _run(stage: ExitStage, action: Callable[[], object]) -> None:
    due = [other for other, its_stage in _pending.items() if its_stage < stage or other == action]
    with ExitStack() as stack:  # last in, first out, and past any that raises
        for other in sorted(due, key=_pending.__getitem__, reverse=True):
            del _pending[other]
            stack.callback(other)


def has_raised() -> bool:
    """At exit: whether an exception has ended the script. Python does not tell the status of `sys.exit`."""
    # C code also leaves an error there that it printed and passed over, as after a failed import of NumPy.
    trace = getattr(sys, "last_traceback", None)
    while trace:
        frame, trace = trace.tb_frame, trace.tb_next
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            return True
    return False


def end_process(reason: str) -> NoReturn:
    try:
        print(f"dlaunch: {reason}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)
