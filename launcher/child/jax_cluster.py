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
# Not "jax", which libraries look up just to learn whether it is installed.
_TRIGGER = "jax._src"


def variables(rank_environment: Mapping[str, str]) -> dict[str, str]:
    return {
        MARK: "dlaunch",
        "OMPI_COMM_WORLD_SIZE": rank_environment["WORLD_SIZE"],
        "OMPI_COMM_WORLD_RANK": rank_environment["RANK"],
        "OMPI_COMM_WORLD_LOCAL_RANK": rank_environment["LOCAL_RANK"],
    }


class _ImportWatcher:
    """A finder that finds nothing."""

    def __init__(self, pending: dict[str, str]) -> None:
        self._pending = pending

    def find_spec(self, name: str, *_: object) -> None:
        if name == _TRIGGER:
            os.environ.update(self._pending)


def announce_on_import() -> None:
    if _TRIGGER in sys.modules:
        os.environ.update(variables(os.environ))
    else:
        sys.meta_path.insert(0, _ImportWatcher(variables(os.environ)))
