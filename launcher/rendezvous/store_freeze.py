"""Tells nodes that gave up on a frozen store from nodes that were lost. No I/O.

When the node that serves the store wakes, the others may have gone. But the whole job may have been suspended
with it, and then they have not. So the freeze is the cause only once a node proves to have gone during it.
"""

from __future__ import annotations

import math

from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rendezvous.messages import Status

# In heartbeats. Statuses that were sent to the frozen store arrive within this time of its waking.
SETTLING = 2


class StoreFreeze:
    def __init__(self) -> None:
        self._settling = 0.0
        self._freeze: Failure | None = None
        self._is_reported = False
        self._woke = -math.inf
        self._last_loss = (math.inf, -math.inf)  # when that node was last heard, and when it was given up

    def hear(self, status: Status, now: float, heartbeat_interval: float) -> None:
        if not status.node.serves_store:
            return
        self._settling = SETTLING * heartbeat_interval
        if status.store_freeze and not (self._is_reported and status.store_freeze == self._freeze):
            self._freeze, self._woke = status.store_freeze, now
        self._is_reported = status.store_freeze is not None

    def lose(self, heard: float, now: float) -> None:
        if self.cause() is None:
            self._last_loss = heard, now

    def cause(self) -> Failure | None:
        heard, given_up = self._last_loss
        went_meanwhile = heard <= self._woke + self._settling and given_up >= self._woke - self._settling
        return self._freeze if went_meanwhile else None
