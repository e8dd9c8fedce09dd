"""A rank's own clocks: of its waiting, and of the time that it loses to the scheduler and to the collector.

Time in which the thread could run and has no core is neither work nor waiting. Linux counts it, and it is
kept apart, so that ranks that outnumber the cores still show equal work.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
from _thread import get_ident
from collections import deque
from functools import partial
from itertools import accumulate
from time import monotonic, thread_time, thread_time_ns

Mark = tuple[float, float, float]  # the time, and so far the delay and the collector's time
BackwardMark = tuple[float, float]  # the time, and how much of it so far is known not to be sleep

_FRESH = 2e-4  # the delay cannot have grown by more than the time since it was read
_SPARE_FD = 220


class DelayClock:
    """How long the thread that makes it has been runnable without a core. Only Linux tells."""

    def __init__(self) -> None:
        self._schedstat, self._read_at, self._seconds = -1, 0.0, 0.0
        with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb") as file:
            self._schedstat = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _SPARE_FD)
            # Python's own lets go of the GIL, which a busy thread of the script would keep for milliseconds.
            self._pread, self._text = ctypes.PyDLL(None).pread, ctypes.create_string_buffer(64)
            self._rest = self._text, ctypes.c_size_t(63), ctypes.c_long(0)

    def seconds(self, now: float) -> float:
        if now - self._read_at > _FRESH and self._schedstat >= 0:
            self._read_at = now
            try:
                size = max(0, self._pread(self._schedstat, *self._rest))
                self._seconds = int(self._text.raw[:size].split()[1]) / 1e9
            except (ValueError, IndexError):  # the script may close any descriptor
                self._schedstat = -1
        return self._seconds


class CollectorClock:
    """The CPU time of Python's garbage collector.

    Its callback is made of native callables alone. A Python function would be where a signal's handler runs
    after a long collection, and the collector drops what a callback raises, such as KeyboardInterrupt.
    """

    def __init__(self) -> None:
        def recorder(latest: deque[tuple[int, int]]) -> property:
            sums = enumerate(accumulate(iter(thread_time_ns, None)), 1)
            return property(partial(next, map(latest.append, sums)))

        # For each phase: how often it has come, and the sum of the clock's readings at those times.
        self._starts, self._stops = deque([(0, 0)], maxlen=1), deque([(0, 0)], maxlen=1)
        self._seconds = 0.0
        phases = type("CollectorPhases", (), {"start": recorder(self._starts), "stop": recorder(self._stops)})
        gc.callbacks.append(partial(getattr, phases()))  # called with the phase, and a dict as the default

    def seconds(self) -> float:
        (started, starts), (stopped, stops) = self._starts[0], self._stops[0]
        if started == stopped:
            self._seconds = (stops - starts) / 1e9
        return self._seconds


class StepClock:
    """Adds up where the time of one step goes, on the thread that trains.

    A `begin` gives None for a call that is not to be timed, or else the argument of its `end`.
    """

    def __init__(self) -> None:
        self._delay, self._collected = DelayClock().seconds, CollectorClock().seconds
        self.sampled = 0.0  # a sampler's estimate of all the waiting, which replaces that of the timed calls
        self._waiting = 0.0  # with the delay meanwhile
        self._waited = self._loading = 0.0  # without it
        self._waited_until = 0.0
        now = monotonic()
        self._began = self._stretch_began = now, self._delay(now), self._collected()
        self.thread = 0  # while this step is timed and no timed call is under way
        self.readings = 0
        self.has_waited = False

    def lap(self, now: float, *, goes_on: bool, is_sampled: bool) -> tuple[float, ...]:
        """The times since the last lap, in the order of steps/work.py's StepWork."""
        began, ended = self._began, (now, self._delay(now), self._collected())
        seconds, delayed, collecting = now - began[0], ended[1] - began[1], ended[2] - began[2]
        waiting, loading = self.sampled if is_sampled else self._waiting, self._loading
        waited = waiting * (1 - delayed / seconds) if is_sampled and seconds else self._waited
        self._began, self.thread = ended, get_ident() if goes_on else 0
        self.sampled = self._waiting = self._waited = self._loading = 0.0
        self.readings += 1
        code = seconds - delayed - waited - loading - collecting
        return seconds, waiting, code, loading, collecting, delayed - (waiting - waited)

    def stretch(self) -> tuple[float, ...]:
        """What needs no timed call, up to the last lap since the last stretch: a mark's three clocks."""
        began, self._stretch_began = self._stretch_began, self._began
        return tuple(ended - earlier for ended, earlier in zip(self._began, began, strict=True))

    def begin(self) -> Mark | None:
        if get_ident() != self.thread:
            return None
        self.thread, now = 0, monotonic()
        self.readings += 1
        return now, self._delay(now), self._collected()

    def end_wait(self, mark: Mark) -> None:
        self.thread, self.has_waited, now = get_ident(), True, monotonic()
        self._waiting, self._waited_until = self._waiting + now - mark[0], now
        self._waited += now - mark[0] - (self._delay(now) - mark[1]) - (self._collected() - mark[2])

    def end_load(self, mark: Mark) -> None:
        self.thread, now = get_ident(), monotonic()
        self._loading += now - mark[0] - (self._delay(now) - mark[1]) - (self._collected() - mark[2])

    def begin_backward(self) -> BackwardMark | None:
        """Native code computes the gradients, and sleeps until they are reduced. Hooks may be timed too."""
        if not (mark := self.begin()):
            return None
        self.thread = get_ident()
        return mark[0], mark[1] + thread_time() + self._waited

    def end_backward(self, mark: BackwardMark, computed_at: float | None = None) -> None:
        """Sleep before `computed_at`, the time of the last gradient, was the rank's own."""
        self.has_waited, now = True, monotonic()
        asleep = max(0.0, now - mark[0] - (self._delay(now) + thread_time() + self._waited - mark[1]))
        waiting = asleep if computed_at is None else now - max(computed_at, self._waited_until)
        self._waiting += waiting
        self._waited += min(asleep, waiting)
