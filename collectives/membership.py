"""This process's place in its job, and its lines to the other ranks that carry no arrays."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property
from typing import TYPE_CHECKING

from dlaunch.collectives.bootstrap.interface import Bootstrap, Meeting
from dlaunch.collectives.bootstrap.unified import UnifiedBootstrap
from dlaunch.collectives.environment import CHECK_COLLECTIVES, ENDPOINTS_KEY, USER_KEYS, JobEnvironment
from dlaunch.collectives.external.seat import find_seat
from dlaunch.collectives.flags import unified_comm
from dlaunch.collectives.mpi_loading import load_mpi
from dlaunch.store import Store, connect

if TYPE_CHECKING:
    from dlaunch.collectives.engines.mpi import MPIEngine
    from dlaunch.collectives.external.startup import GuestMPI

DEFAULT_TIMEOUT = 1800.0


class Membership:
    """Under another launcher, making one waits for all ranks. Otherwise nothing is opened until needed."""

    def __init__(self, timeout: float) -> None:
        seat = find_seat()
        job = None if seat else JobEnvironment.current()
        self._guest_mpi: GuestMPI | None = None
        if seat and seat.size > 1:
            from dlaunch.collectives.external.joining import join

            job, self._guest_mpi, _ = join(seat, timeout)
        self._job = job
        self.shm_prefix = job.shm_prefix if job else f"dlaunch-{secrets.token_hex(8)}-"
        self.rank, self.size = (job.rank, job.size) if job else (0, 1)
        self.local_rank, self.local_size = (job.local_rank, job.local_size) if job else (0, 1)
        self.checked = bool(os.environ.get(CHECK_COLLECTIVES))
        self.timeout = timeout
        self._opened = ExitStack()

    @cached_property
    def user_store(self) -> Store:
        return self.open_store(USER_KEYS)

    def open_store(self, keys: str) -> Store:
        """A part of the attempt's keys, on a connection of its own, which the user may close."""
        return self._connect().prefixed(keys)

    def start_mpi(self) -> MPIEngine:
        return self._guest_mpi.start(self.timeout) if self._guest_mpi else load_mpi(self.rank, self.size)

    def share_memory(self, engine: MPIEngine, group_id: bytes) -> MPIEngine:
        """A new group's engine, over shared memory if all its members can have that."""
        from dlaunch.collectives.engines.shared.joining import with_shared_memory  # it needs MPI running

        return with_shared_memory(engine, self.shm_prefix + group_id.hex(), self.rank)

    def share_id(self, name: str, ranks: tuple[int, ...], make_id: Callable[[], bytes]) -> bytes:
        """Hand the id that the group's first rank makes to all its members."""
        bootstrap = UnifiedBootstrap(self._store, self.rank) if unified_comm() else self._legacy
        return bootstrap.share(
            Meeting(name, ranks, self.timeout), make_id() if ranks[0] == self.rank else None
        )

    def close(self) -> None:
        self._opened.close()

    @cached_property
    def _store(self) -> Store:
        return self._connect()

    def _connect(self) -> Store:
        if self._job:
            store = self._opened.enter_context(connect(self._job.store_url, token=self._job.token))
            return store.prefixed(self._job.key_prefix)
        from dlaunch.store.serve import serve

        token = secrets.token_hex(16)
        server = self._opened.enter_context(closing(serve(token)))
        return self._opened.enter_context(connect(f"tcp://127.0.0.1:{server.port}", token=token))

    @cached_property
    def _legacy(self) -> Bootstrap:
        from dlaunch.collectives.bootstrap.legacy import lasting_bootstrap

        assert self._job, "a world of one shares no id"
        endpoints = self._store.get(ENDPOINTS_KEY).decode().split(",")
        secret = f"{self._job.token}/{self._job.key_prefix}".encode()
        return lasting_bootstrap(tuple(endpoints), self.rank, secret)
