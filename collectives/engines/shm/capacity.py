"""Whether shared memory can be had here. The health check asks too, so this imports no array library."""

from __future__ import annotations

import os

FOLDER = "/dev/shm"
# Each rank has two. Small enough to stay in the cache, large enough that the barriers cost little.
BUFFER_BYTES = 256 << 10
# A group leaves this much to MPI, NCCL and DataLoader workers, which have nothing to fall back on.
LEFT_FREE = 64 << 20


def extension_problem() -> str | None:
    try:
        from dlaunch.collectives.engines.shm import native  # noqa: F401
    except ImportError:
        return "dlaunch was installed without its C extension"
    return None


def free_bytes() -> int:
    status = os.statvfs(FOLDER)
    return status.f_bavail * status.f_frsize
