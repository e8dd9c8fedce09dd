"""A communicator's engines for device memory, each made by the first call that needs it.

So a job that only sends host arrays loads no vendor's library, and an unused group costs no device memory.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from dlaunch.collectives.arrays.buffer import HOST
from dlaunch.collectives.arrays.on_device import copy_on_device
from dlaunch.collectives.arrays.staging import ArraySpec
from dlaunch.collectives.bootstrap.unified import GroupSpec
from dlaunch.collectives.context import RankContext
from dlaunch.collectives.device import Device, selection
from dlaunch.collectives.engines.engine import Engine, SoloEngine
from dlaunch.collectives.errors import CommunicationError, UsageError
from dlaunch.collectives.mpi_owner import skip_c_exit_handlers
from dlaunch.collectives.progress import progress
from dlaunch.collectives.shutdown import ExitStage, at_exit, end_process, has_raised
from dlaunch.store.errors import DlaunchError

if TYPE_CHECKING:
    from dlaunch.collectives.engines.ccl.engine import CclEngine

Ranks = tuple[int, ...]

_SOLO = SoloEngine(copy_on_device)
# In the order of their making, which all their members share: a library's destroy may wait for the others'.
_connected: dict[CclEngine, None] = {}
os.register_at_fork(after_in_child=_connected.clear)


class DeviceEngines:
    def __init__(
        self,
        context: RankContext,
        world_ranks: Ranks,
        name: str,
        timeout: float,
        peer_fault: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._peer_fault = peer_fault
        self.whole: CclEngine | None = None
        self.pinned: Device | None = None  # by the first call on device memory
        self.timeout = timeout
        self._context, self._world_ranks, self._name = context, world_ranks, name
        self._engines: dict[str, CclEngine] = {}
        self._failures: dict[str, str] = {}

    @property
    def device(self) -> Device:
        return self.pinned or selection.current()

    @property
    def connected(self) -> bool:
        return bool(self._engines)

    def check(self, spec: ArraySpec) -> None:
        """Refuse an array on any device but the communicator's."""
        if spec.device == (device := self.device):
            return
        if spec.device_kind not in ("gpu", "xpu"):
            remedy = "pass an array in host memory, or on the rank's accelerator"
        elif device == HOST:
            remedy = (
                "start the job with --device gpu or xpu and without DEVICE=cpu, or pass it in host memory"
            )
        elif self.pinned:
            remedy = "move it there, or make another group after dlaunch.device.set"
        else:
            remedy = f"move it there, or first call dlaunch.device.set({spec.device!r})"
        raise UsageError(f"this array is on {spec.device}, and the communicator on {device}; {remedy}")

    def localised(self, spec: ArraySpec) -> ArraySpec:
        """A peer's array on its device, as it arrives on this rank's."""
        if spec.device_kind != (device := self.device).kind:
            raise UsageError(f"a peer sends an array on {spec.device}, and this rank is on {device}")
        return spec._replace(device=str(device))

    def for_all(self) -> Engine:
        if len(self._world_ranks) == 1:
            return _SOLO
        if self.whole is None:
            self.whole = self._engine("all", self._world_ranks)
        return self.whole

    def for_pair(self, peer: int) -> tuple[Engine, int]:
        """An engine that two ranks can make without the others, and the peer's rank in it."""
        pair = tuple(sorted((self._context.rank, self._world_ranks[peer])))
        engine = self._engine(f"{pair[0]}-{pair[1]}", pair)
        return engine, 1 - engine.rank

    def close(self) -> None:
        self.whole = None
        engines, self._engines = self._engines, {}
        for engine in engines.values():
            _connected.pop(engine, None)
            engine.close()

    def _engine(self, label: str, ranks: Ranks) -> CclEngine:
        if label in self._failures:  # an id is good for one try
            raise CommunicationError(self._failures[label])
        if label not in self._engines:
            self._engines[label] = engine = self._connect(label, ranks)
            _connected[engine] = None
            progress.on_device = True
            at_exit(ExitStage.WORK, _close_at_exit)
        return self._engines[label]

    def _connect(self, label: str, ranks: Ranks) -> CclEngine:
        from dlaunch.collectives.engines.ccl.comm import CclComm
        from dlaunch.collectives.engines.ccl.engine import CclEngine
        from dlaunch.collectives.engines.ccl.library import load_ccl

        device, context = self.device, self._context
        ccl = load_ccl(str(selection.library(device)))
        self.pinned = device
        try:
            spec = GroupSpec(f"{ccl.name}/{self._name}/{label}", ranks, self.timeout)
            count, rank = math.ceil(len(ranks) / (ccl.ranks_per_id or len(ranks))), ranks.index(context.rank)
            group_id = context.share_ids(spec, ccl.make_id, count, is_able=ccl.takes_several_ids)
            comm = CclComm(ccl, group_id, rank, len(ranks), device.index, self.timeout, self._peer_fault)
            return CclEngine(comm)
        except DlaunchError as error:
            self._failures[label] = str(error)
            raise


def close_all(*, at_exit: bool = False) -> None:
    for engine in list(_connected):
        del _connected[engine]
        engine.close(at_exit=at_exit)


def _close_at_exit() -> None:
    """Work that is still queued when a process ends would leave its peers waiting.

    After an exception they wait in any case, and their launcher can end that only once this rank has gone.
    """
    from dlaunch.collectives.engines.ccl.comm import is_any_release_overdue

    if not has_raised():
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be None, broken or closed
            sys.stdout.flush()
        try:
            close_all(at_exit=True)
        except Exception as error:  # Python would print it, and still exit with 0
            end_process(str(error))
    if _connected or is_any_release_overdue():
        skip_c_exit_handlers()  # they would take the runtime away under the library's threads
