"""Whether shared memory can be had here. The health check asks too, so this imports no array library."""

from __future__ import annotations

import os

FOLDER = "/dev/shm"
# Each rank has two. Small enough to stay in the cache, large enough that the barriers cost little.
BUFFER_BYTES = 256 << 10
# A group leaves the rest to MPI, NCCL and DataLoader workers, which have nothing to fall back on.
_LEFT_FREE = 64 << 20


def extension_problem() -> str | None:
    try:
        from dlaunch.collectives.engines.shm import native  # noqa: F401
    except ImportError:
        return "dlaunch was installed without its C extension"
    return None


def needed(ranks: int) -> int:
    """The free bytes that a group must find."""
    return 2 * BUFFER_BYTES * ranks + _LEFT_FREE


def has_space(ranks: int) -> bool:
    try:
        status = os.statvfs(FOLDER)
    except OSError:
        return False
    return status.f_bavail * status.f_frsize >= needed(ranks)
