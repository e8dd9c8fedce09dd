"""A process manager for any MPI: the one for PMI-1, and beside it a port for PMIx."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from dlaunch.launcher.agent.pmix.namespace import Namespace, PmixHooks
from dlaunch.launcher.agent.pmix.variables import rank_variables
from dlaunch.launcher.agent.process_manager import ProcessManager
from dlaunch.launcher.config.former_launcher import may_run_mpirun
from dlaunch.launcher.tasks import Tasks
from dlaunch.store import Store
from dlaunch.store.net import LOOPBACK, listen

if TYPE_CHECKING:
    from dlaunch.launcher.agent.pmix.service import PmixService


class WithPmix:
    def __init__(
        self,
        pmi: ProcessManager,
        namespace: Namespace,
        env: Mapping[str, str],
        store: Store,
        tasks: Tasks,
        hooks: PmixHooks,
    ) -> None:
        """`env` is what the ranks share."""
        self._pmi, self._namespace, self.shm_prefixes = pmi, namespace, pmi.shm_prefixes
        self._service: PmixService | None = None
        self._loop, self._listener = asyncio.get_running_loop(), listen(LOOPBACK, 0)
        self._variables = rank_variables(namespace, self._listener.getsockname()[1], env)
        # The processes of a rank's own mpirun never call here, but inherit the folder's name.
        if any(may_run_mpirun(each.program) for each in namespace.config.per_program()):
            with contextlib.suppress(OSError):
                namespace.make_folder()

        def start() -> None:
            from dlaunch.launcher.agent.pmix.service import PmixService

            self._loop.remove_reader(self._listener)
            self._service = PmixService(self._listener, pmi, namespace, env, store, tasks, hooks)

        self._loop.add_reader(self._listener, start)

    def attach(self, rank: int) -> tuple[dict[str, str], dict[int, int]]:
        variables, fds = self._pmi.attach(rank)
        return variables | self._variables[rank], fds

    def is_used(self) -> bool:
        return self._pmi.is_used() or bool(self._service and self._service.is_used())

    def is_running(self, rank: int) -> bool:
        return self._of(rank).is_running(rank)

    def call_of(self, rank: int) -> str:
        return self._of(rank).call_of(rank)

    def waiting_since(self, rank: int) -> float:
        return self._of(rank).waiting_since(rank)

    def excuse(self, rank: int) -> None:
        self._pmi.excuse(rank)
        if self._service:
            self._service.excuse(rank)

    def close(self) -> None:
        self._pmi.close()
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener)
            self._listener.close()
        if self._service:
            self._service.close()
        self._namespace.remove_folder()

    def _of(self, rank: int) -> ProcessManager | PmixService:
        return self._service if self._service and self._service.is_running(rank) else self._pmi
