"""How many steps `every="auto"` should leave between commits, as one rank sees it."""

from __future__ import annotations

import math
from collections import deque

_SHARE = 0.016  # of the time; the promise is 2%, and the readings are noisy
_GROWTH = 4
_READINGS = 6
_BUFFERS = 2  # the first commit into each also pays for its pages


class IntervalEstimate:
    def __init__(self, interval: int) -> None:
        self._interval = interval
        self._commits = 0
        self._costs: deque[float] = deque(maxlen=_READINGS)
        self._step_times: deque[float] = deque(maxlen=2)
        self._steps, self._seconds = 0, 0.0

    def add_time(self, seconds: float, steps: int) -> None:
        self._steps += steps
        self._seconds += seconds

    def propose(self, *, preparing: float, waiting: float, copying: float) -> int:
        """Given the seconds that this commit took. The agent then works about as long as the copying did."""
        self._commits += 1
        if self._commits == _BUFFERS + 1:
            self._costs.clear()
        self._costs.append(preparing + 2 * copying + (waiting if self._commits > _BUFFERS else 0))
        if self._steps:
            self._step_times.append(self._seconds / self._steps)
            self._steps, self._seconds = 0, 0.0
        if self._step_times:
            costs = sorted(self._costs)[:-1] or self._costs  # one slow commit changes nothing
            wanted = sum(costs) / len(costs) / (_SHARE * max(min(self._step_times), 1e-9))
            self._interval = max(1, min(math.ceil(wanted), _GROWTH * self._interval))
        return self._interval
