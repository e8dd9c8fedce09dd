"""This process's place in its job, and its connections to the other ranks that carry no arrays."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property
from typing import TYPE_CHECKING

from dlaunch.collectives.bootstrap.unified import GroupSpec, share_several, share_through_store
from dlaunch.collectives.engines.mpi_loading import load_mpi
from dlaunch.collectives.environment import CHECK_COLLECTIVES, ENDPOINTS_KEY, USER_KEYS, JobEnvironment
from dlaunch.collectives.flags import unified_comm
from dlaunch.collectives.launcher_env import SRUN, find_launcher
from dlaunch.collectives.slurm import warn_of_step_in_part
from dlaunch.collectives.topology import Topology
from dlaunch.store import Store, connect

if TYPE_CHECKING:
    from dlaunch.collectives.bootstrap.legacy import LegacyBootstrap
    from dlaunch.collectives.engines.mpi import MPIEngine
    from dlaunch.collectives.external.departures import Departures
    from dlaunch.collectives.external.join import ExternalJob

DEFAULT_TIMEOUT = 1800.0


class RankContext:
    """Making one only reads variables. All but the rank and the size need `join` first."""

    def __init__(self) -> None:
        self._launcher = find_launcher()
        self._job = None if self._launcher else JobEnvironment.current()
        self._external: ExternalJob | None = None
        self._opened = ExitStack()
        launched = self._launcher or self._job
        self.has_launcher = launched is not None
        self.rank, self.size = (launched.rank, launched.size) if launched else (0, 1)
        self.checked = bool(os.environ.get(CHECK_COLLECTIVES))

    def join(self, timeout: float) -> None:
        """Under another launcher, the process's first call waits for all ranks. Otherwise it does nothing."""
        if self._launcher and self._launcher.launcher is SRUN:
            warn_of_step_in_part()
        if self._launcher and self.size > 1:
            from dlaunch.collectives.external.join import join

            self._external = join(self._launcher, timeout)
            self._job = self._external.job

    @property
    def local_place(self) -> tuple[int, int]:
        return (self._job.local_rank, self._job.local_size) if self._job else (0, 1)

    @property
    def departures(self) -> Departures | None:
        """None where the launcher ends a job whose ranks wait in vain, as dlaunch and mpiexec do."""
        return self._external.mpi.departures if self._external and self._external.mpi else None

    @property
    def shm_prefix(self) -> str:
        assert self._job, "a world of one shares no memory"
        return self._job.shm_prefix

    @cached_property
    def topology(self) -> Topology:
        if self._external:
            return self._external.topology
        return Topology.from_layout((self._job and self._job.layout) or [[1, self.size]])

    @cached_property
    def user_store(self) -> Store:
        return self.open_store(USER_KEYS)

    def open_store(self, keys: str) -> Store:
        """A part of the attempt's keys, on a connection of its own, which the user may close."""
        return self._connect().prefixed(keys)

    def is_first(self, key: str) -> bool:
        """True in just one of the ranks that ask."""
        own = str(self.rank).encode()
        return self.size == 1 or self._store.compare_set(key, None, own) == own

    def start_mpi(self, timeout: float) -> MPIEngine:
        if self._external and self._external.mpi:
            return self._external.mpi.start(timeout)
        return load_mpi(self.rank, self.size)

    def share_id(self, spec: GroupSpec, make_id: Callable[[], bytes]) -> bytes:
        """Hand the id that the group's first rank makes to all its members, or raise BootstrapTimeout."""
        legacy = None if unified_comm() else self._legacy
        made = make_id() if spec.ranks[0] == self.rank else None
        return legacy.share(spec, made) if legacy else share_through_store(self._store, self.rank, spec, made)

    def share_ids(self, spec: GroupSpec, make_id: Callable[[], bytes], count: int, *, is_able: bool) -> bytes:
        """As `share_several`. The legacy bootstrap has one id for any group."""
        if count == 1 or not unified_comm():
            return self.share_id(spec, make_id)
        return share_several(self._store, self.rank, spec, make_id, count, is_able=is_able)

    def close(self) -> None:
        self._opened.close()

    @cached_property
    def _store(self) -> Store:
        return self._connect()

    def _connect(self) -> Store:
        if self._job:
            return self._opened.enter_context(_connect_to(self._job)).prefixed(self._job.key_prefix)
        from dlaunch.store.serve import serve

        token = secrets.token_hex(16)
        server = self._opened.enter_context(closing(serve(token)))
        return self._opened.enter_context(connect(f"tcp://127.0.0.1:{server.port}", token=token))

    @cached_property
    def _legacy(self) -> LegacyBootstrap:
        from dlaunch.collectives.bootstrap.legacy import process_bootstrap

        assert self._job, "a world of one shares no id"
        endpoints = self._store.get(ENDPOINTS_KEY).decode().split(",")
        secret = f"{self._job.token}/{self._job.key_prefix}".encode()
        return process_bootstrap(tuple(endpoints), self.rank, secret)


def _connect_to(job: JobEnvironment) -> Store:
    if not job.relay:
        return connect(job.store_url, token=job.token)
    from dlaunch.store.relay.caller import RelayAccess
    from dlaunch.store.relay.client import connect_through

    return connect_through(RelayAccess.parse(job.relay), job.relay_token, job.store_url, job.token)
