"""Starting MPI, and making sure that it sees the same world as the launcher."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dlaunch.collectives import mpi_owner
from dlaunch.collectives.errors import CommunicationError, UsageError
from dlaunch.collectives.launcher_env import find_launcher

if TYPE_CHECKING:
    from dlaunch.collectives.engines.mpi import MPIEngine

NEEDS_PMI = (
    "Call init() in the rank's own process, with the launcher's variables unchanged. Under torchrun and "
    "Paddle's launcher it needs an MPI of MPICH's family (`pip install mpich`); dlaunch starts Open MPI too"
)


def load_mpi(rank: int, size: int, advice: str = NEEDS_PMI) -> MPIEngine:
    """The engine of MPI's world. `advice` is for an MPI that sees another world."""
    with _loading():
        from dlaunch.collectives.engines import mpi
    world = mpi.world_engine()
    mpi_owner.claim()
    if (world.rank, world.size) != (rank, size):
        raise CommunicationError(
            f"this is rank {rank} of {size}, but MPI ({mpi.library_version()}) takes it for "
            f"rank {world.rank} of {world.size}. {advice}"
        )
    return world


def refuse_in_child(call: str, size: int) -> None:
    """Before a group forms, where the other ranks would take a child for its rank."""
    if size > 1 and mpi_owner.is_child() and find_launcher() is None:
        raise UsageError(
            f"{call} works only in the rank's own process, and this is a child of it. If multiprocessing has "
            'imported the script again, move the call under `if __name__ == "__main__":`. If this is meant '
            "to be the rank's program, exec it, or start it with close_fds=False before the rank starts MPI"
        )


def is_bundled() -> bool:
    """Will mpi4py load the library of the `mpich` wheel?"""
    from importlib.metadata import distributions

    chosen = os.environ.get("MPI4PY_LIBMPI") or os.environ.get("MPI4PY_MPIABI")
    return not chosen and any(distributions(name="mpich"))


def load_unstarted() -> str:
    """Load the library without starting it, unless the script has. Returns the vendor's name."""
    with _loading():
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc.initialize = False
        from mpi4py import MPI
    return MPI.get_vendor()[0]


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except (ImportError, RuntimeError, OSError) as error:
        raise CommunicationError(
            "the CPU communicator needs mpi4py and an MPI library, and could not load them; "
            "`pip install mpi4py mpich` brings both, and MPI4PY_LIBMPI=/path/to/libmpi.so names a site's "
            f"own. The loader says: {error}"
        ) from None
