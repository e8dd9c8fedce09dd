"""Lets a bare `jax.distributed.initialize()` find its rank.

JAX has no variables of its own for that. It reads other launchers', Open MPI's first, so those win even
inside a Slurm step. They could mislead other libraries, so a rank has them only once it imports JAX.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# JAX only looks whether it is set, since JAX_COORDINATOR_ADDRESS gives the address.
MARK = "OMPI_MCA_orte_hnp_uri"
_ADDRESS = "0.0;dlaunch"  # Open MPI 4 fails unless it has this form
RANK_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
# Not "jax", which libraries look up just to learn whether it is installed.
TRIGGER = "jax._src"


def variables(rank_environment: Mapping[str, str]) -> dict[str, str]:
    values = (rank_environment[name] for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK"))
    return {MARK: _ADDRESS, **dict(zip(RANK_VARIABLES, values, strict=True))}


class _ImportWatcher:
    """A finder that finds nothing."""

    def __init__(self, pending: dict[str, str]) -> None:
        self._pending = pending

    def find_spec(self, name: str, *_: object) -> None:
        if name == TRIGGER:
            os.environ.update(self._pending)


def announce_on_import() -> None:
    if TRIGGER in sys.modules:
        os.environ.update(variables(os.environ))
    else:
        sys.meta_path.insert(0, _ImportWatcher(variables(os.environ)))
