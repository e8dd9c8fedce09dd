"""A world as PMIx knows it."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from dlaunch.collectives.mpi_owner import PMIX_PREFIX
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.rendezvous.messages import Assignment

SERVER = "dlaunch"  # the server's own namespace
SHM = "/dev/shm"


class Namespace:
    def __init__(self, config: JobConfig, assignment: Assignment, shm_prefix: str) -> None:
        self.config, self.assignment, self.size = config, assignment, assignment.world_size
        self.ranks = range(assignment.first_rank, assignment.first_rank + config.nproc)  # on this node
        # libpmix believes whoever knows the name, and any user of the host can reach loopback.
        secret = f"{config.store.token} {config.job_id} {assignment.key_prefix}"
        self.name = PMIX_PREFIX + hashlib.sha256(secret.encode()).hexdigest()[:32]
        self.host = os.uname().nodename.partition(".")[0]  # as under mpirun
        self.programs = config.attributes.program_sizes or (self.size,)  # how many ranks each has
        self.universe_size = config.universe_size or self.size
        # For Open MPI's files, once a rank needs it. In /dev/shm the guardian removes it, whatever happens.
        parent = SHM if os.access(SHM, os.W_OK) else os.environ.get("TMPDIR") or "/tmp"
        self.folder = os.path.join(parent, f"{shm_prefix}pmix-{os.urandom(6).hex()}")

    def make_folder(self) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)

    def remove_folder(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


class MpiRank(Protocol):
    pid: int

    def aborted(self, code: int, last_words: Sequence[str] = ()) -> None: ...

    def refused(self, what: str, hint: str) -> None: ...


class PmixHooks(NamedTuple):
    rank: Callable[[int], MpiRank]
    on_finalize: Callable[[], None]  # a rank has begun to wait in MPI_Finalize
    on_error: Callable[[str], None]
