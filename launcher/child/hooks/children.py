"""Keeps a rank's children away from its MPI, in a script that may never import dlaunch.

Until the rank starts MPI itself, a child may be its real program, and inherits the process manager.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import SourceFileLoader

from ..after_import import after_import
from ..files import OUR_FOLDER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# By its path, since this interpreter may lack dlaunch. It needs only the standard library.
_MPI_OWNER = os.path.join(OUR_FOLDER, os.pardir, os.pardir, "collectives", "mpi_owner.py")


def keep_from_mpi() -> None:
    after_import("mpi4py.MPI", _claim_at_start, before=lambda: mpi_owner().renounce_in_worker())


def _claim_at_start() -> None:
    mpi: Any = sys.modules["mpi4py.MPI"]
    if mpi.Is_initialized():
        mpi_owner().claim()
        return

    def claiming(start: Any) -> Any:
        def start_and_claim(*args: Any, **kwargs: Any) -> Any:
            result = start(*args, **kwargs)
            mpi_owner().claim()
            return result

        return start_and_claim

    mpi.Init, mpi.Init_thread = claiming(mpi.Init), claiming(mpi.Init_thread)


def mpi_owner() -> Any:
    name = f"{__package__}.mpi_owner"
    if name not in sys.modules:
        module = type(sys)(name)
        SourceFileLoader(name, _MPI_OWNER).exec_module(module)
        sys.modules[name] = module
    return sys.modules[name]
