"""This process's place in its job, and its lines to the other ranks that carry no arrays."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property

from dlaunch.collectives.bootstrap.interface import Bootstrap, Meeting
from dlaunch.collectives.bootstrap.unified import UnifiedBootstrap
from dlaunch.collectives.environment import CHECK_COLLECTIVES, ENDPOINTS_KEY, USER_KEYS, JobEnvironment
from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.flags import unified_comm
from dlaunch.store import Store, connect

_OTHER_LAUNCHERS_SIZES = (
    "WORLD_SIZE",
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PADDLE_TRAINERS_NUM",
    "SLURM_STEP_NUM_TASKS",
)


class Membership:
    """Nothing is opened until it is needed, so a world of one costs no socket."""

    def __init__(self, timeout: float) -> None:
        self._job = job = JobEnvironment.current()
        if job is None:
            _refuse_other_launchers()
        self.rank, self.size = (job.rank, job.size) if job else (0, 1)
        self.local_rank, self.local_size = (job.local_rank, job.local_size) if job else (0, 1)
        self.checked = bool(os.environ.get(CHECK_COLLECTIVES))
        self.timeout = timeout
        self._opened = ExitStack()

    @cached_property
    def user_store(self) -> Store:
        return self._connect().prefixed(USER_KEYS)  # its own connection, which the user may close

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
        from dlaunch.store.server import StoreServer

        token = secrets.token_hex(16)
        server = self._opened.enter_context(
            closing(StoreServer(socket.create_server(("127.0.0.1", 0)), token))
        )
        server.start()
        return self._opened.enter_context(connect(f"tcp://127.0.0.1:{server.port}", token=token))

    @cached_property
    def _legacy(self) -> Bootstrap:
        from dlaunch.collectives.bootstrap.legacy import LegacyBootstrap

        assert self._job, "a world of one shares no id"
        endpoints = self._store.get(ENDPOINTS_KEY).decode().split(",")
        secret = f"{self._job.token}/{self._job.key_prefix}".encode()
        return self._opened.enter_context(closing(LegacyBootstrap(endpoints, self.rank, secret)))


def _refuse_other_launchers() -> None:
    for name in _OTHER_LAUNCHERS_SIZES:
        size = os.environ.get(name, "").strip()
        if size.isdecimal() and int(size) > 1:
            raise UsageError(
                f"{name}={size} says that another launcher started this process as one of {size} ranks, and "
                f"dlaunch.init() cannot join those. Start it with `dlaunch --nproc {size} SCRIPT`, "
                f"or unset {name} to run alone"
            )
