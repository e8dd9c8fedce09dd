"""Starting MPI, and making sure that it sees the same world as the launcher."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dlaunch.collectives.errors import CommunicationError

if TYPE_CHECKING:
    from dlaunch.collectives.engines.mpi import MPIEngine

NEEDS_PMI = (
    "dlaunch starts MPI through PMI-1, which MPICH's family speaks and Open MPI does not; "
    "`pip install mpich`, and call init() in the rank's own process"
)


def load_mpi(rank: int, size: int, advice: str = NEEDS_PMI) -> MPIEngine:
    """The engine of MPI's world. `advice` is for an MPI that sees another world."""
    with _loading():
        from dlaunch.collectives.engines import mpi
    world = mpi.world_engine()
    if (world.rank, world.size) != (rank, size):
        raise CommunicationError(
            f"this is rank {rank} of {size}, but MPI ({mpi.library_version()}) takes it for "
            f"rank {world.rank} of {world.size}. {advice}"
        )
    return world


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
