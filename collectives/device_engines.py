"""A communicator's engines for device memory, each made by the first call that needs it.

So a job that only sends host arrays loads no vendor's library, and an unused group costs no device memory.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
from typing import TYPE_CHECKING

from dlaunch.collectives.arrays.buffer import HOST
from dlaunch.collectives.arrays.on_device import copy_on_device
from dlaunch.collectives.arrays.staging import Form
from dlaunch.collectives.device import Device, selection
from dlaunch.collectives.engines.device import DeviceEngine
from dlaunch.collectives.engines.device_link import Link, end_process
from dlaunch.collectives.engines.engine import Engine
from dlaunch.collectives.engines.solo import SoloEngine
from dlaunch.collectives.errors import CommunicationError, UsageError
from dlaunch.collectives.progress import progress
from dlaunch.collectives.vendors.vendor import vendor_named
from dlaunch.store.errors import DlaunchError

if TYPE_CHECKING:
    from dlaunch.collectives.membership import Membership

Ranks = tuple[int, ...]

_SOLO = SoloEngine(copy_on_device)
# In the order of their making, which all their members share: a library's destroy may wait for the others'.
_connected: dict[DeviceEngine, None] = {}


class DeviceEngines:
    def __init__(self, membership: Membership, world_ranks: Ranks, name: str) -> None:
        self.whole: DeviceEngine | None = None
        self.pinned: Device | None = None  # by the first call on device memory
        self._membership, self._world_ranks, self._name = membership, world_ranks, name
        self._engines: dict[str, DeviceEngine] = {}
        self._failures: dict[str, str] = {}

    @property
    def device(self) -> Device:
        return self.pinned or selection.current()

    @property
    def connected(self) -> bool:
        return bool(self._engines)

    def check(self, form: Form) -> None:
        """Refuse an array on any device but the communicator's."""
        if form.device == (device := self.device):
            return
        if form.device_kind not in ("gpu", "xpu"):
            remedy = "pass an array in host memory, or on the rank's accelerator"
        elif device == HOST:
            remedy = (
                "start the job with --device gpu or xpu and without DEVICE=cpu, or pass it in host memory"
            )
        elif self.pinned:
            remedy = "move it there, or make another group after dlaunch.device.set"
        else:
            remedy = f"move it there, or first call dlaunch.device.set({form.device!r})"
        raise UsageError(f"this array is on {form.device}, and the communicator on {device}; {remedy}")

    def localised(self, form: Form) -> Form:
        """A peer's array on its device, as it arrives on this rank's."""
        if form.device_kind != (device := self.device).kind:
            raise UsageError(f"a peer sends an array on {form.device}, and this rank is on {device}")
        return form._replace(device=str(device))

    def for_all(self) -> Engine:
        if len(self._world_ranks) == 1:
            return _SOLO
        if self.whole is None:
            self.whole = self._engine("all", self._world_ranks)
        return self.whole

    def for_pair(self, peer: int) -> tuple[Engine, int]:
        """An engine that two ranks can make without the others, and the peer's rank in it."""
        pair = tuple(sorted((self._membership.rank, self._world_ranks[peer])))
        engine = self._engine(f"{pair[0]}-{pair[1]}", pair)
        return engine, 1 - engine.rank

    def close(self) -> None:
        self.whole = None
        engines, self._engines = self._engines, {}
        for engine in engines.values():
            _connected.pop(engine, None)
            engine.close()

    def _engine(self, label: str, ranks: Ranks) -> DeviceEngine:
        if label in self._failures:  # an id is good for one try
            raise CommunicationError(self._failures[label])
        if label not in self._engines:
            self._engines[label] = engine = self._connect(label, ranks)
            _connected[engine] = None
            progress.on_device = True
            _close_at_exit()
        return self._engines[label]

    def _connect(self, label: str, ranks: Ranks) -> DeviceEngine:
        device, membership = self.device, self._membership
        vendor = vendor_named(str(selection.library(device)))
        self.pinned = device
        try:
            group_id = membership.share_id(f"{vendor.name}/{self._name}/{label}", ranks, vendor.make_id)
            rank = ranks.index(membership.rank)
            return DeviceEngine(Link(vendor, group_id, rank, len(ranks), device.index, membership.timeout))
        except DlaunchError as error:
            self._failures[label] = str(error)
            raise


def close_all() -> None:
    for engine in list(_connected):
        del _connected[engine]
        engine.close()


@functools.cache
def _close_at_exit() -> None:
    """Work that is still queued when a process ends would leave its peers waiting."""

    def close() -> None:
        try:
            close_all()
        except CommunicationError as error:  # Python would print it, and still exit with 0
            sys.stdout.flush()
            end_process(str(error))

    atexit.register(close)
    os.register_at_fork(after_in_child=_connected.clear)
