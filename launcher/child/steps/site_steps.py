"""Counts steps in Python behind a shell script. Any Python there reads this, so the rest loads later."""

from __future__ import annotations

import sys

from ..after_import import after_import

_LIBRARIES = ("torch.optim", "paddle.optimizer", "dlaunch.collectives.progress", "mpi4py.MPI")


def count_on_import() -> None:
    for name in _LIBRARIES:
        after_import(name, _load)


def _load() -> None:
    if f"{__package__}.collective_steps" in sys.modules:
        return
    from .. import origins

    with origins.StandardFirst():
        from . import collective_steps, optimizer_steps
    origins.forget_shadowed()
    optimizer_steps.count_on_import()
    collective_steps.count_on_import()
