"""Time as the state machines see it."""

from __future__ import annotations

import time
from collections.abc import Callable


class Clock:
    """A monotonic clock that leaves out its reader's own long pauses.

    After Ctrl-Z, a suspended allocation or a wait for the store, the silence of others is no evidence
    against them. The machines ask to be stepped every heartbeat, so a longer gap is such a pause.
    """

    def __init__(
        self,
        heartbeat_interval: float,
        source: Callable[[], float] = time.monotonic,
        on_pause: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        self._source, self._on_pause = source, on_pause
        self._longest_gap = 1.5 * heartbeat_interval
        self._last, self._now = source(), 0.0

    def now(self) -> float:
        real = self._source()
        gap, self._last = real - self._last, real
        self._now += min(gap, self._longest_gap)
        if gap > self._longest_gap:
            self._on_pause(gap)
        return self._now
