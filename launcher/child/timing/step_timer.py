"""Splits a rank's steps into its own work and its waiting for others, and gathers them for the agent.

Timing a step takes some system calls, so of short steps it times a few each second. All ranks choose by the
step's number, and so time the same ones.
"""

from __future__ import annotations

from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..channel import Message
    from .wait_sampler import WaitSampler

# Timed steps a second: in the first batches, later, and however many calls a step has
_EARLY_RATE, _RATE, _LEAST_RATE = 10.0, 3.0, 2.0
_EARLY_BATCHES = 15
_READINGS_PER_SECOND = 250
_MOST_ROWS = 32
_GOLDEN = 0.6180339887498949  # its multiples keep in step with no period
_STEPS_TO_FIND_WAITS = 3


class StepTimer:
    """A listener of the step counter. It does nothing until the first step has finished."""

    def __init__(self) -> None:
        self._has_started = self._is_timing = False
        self._duty = 1.0  # the share of the steps that are timed
        self._step = self._row_step = self._steps_timed = 0  # of the last lap; of the last row; all rows
        self._steps = self._batches = 0  # since the last batch; so far
        self._batch_at = 0.0
        self._rows: list[list[int]] = []
        self._sampler: WaitSampler | None = None

    def _start(self) -> None:
        from .clocks import StepClock
        from .timed_calls import TimedCalls

        self._clock = StepClock()
        self._calls, self._has_started = TimedCalls(self._clock), True

    def step_finished(self, step: int, now: float) -> None:
        self._steps += 1
        is_next_timed = step * _GOLDEN % 1 < self._duty and len(self._rows) < _MOST_ROWS
        if not (self._is_timing or is_next_timed):
            return
        if not self._has_started:
            self._start()
            now, self._row_step = monotonic(), step
        clock = self._clock
        times = clock.lap(now, goes_on=is_next_timed, is_sampled=bool(self._sampler))
        if step <= self._step:  # the count has begun anew
            clock.stretch()
            self._row_step = step
        elif self._is_timing:
            self._add_row(step, times)
        self._step, self._is_timing = step, is_next_timed
        self._calls.set_active(is_next_timed and not self._sampler)

    def _add_row(self, step: int, times: tuple[float, ...]) -> None:
        """In microseconds."""
        steps, stretch, self._row_step = step - self._step, step - self._row_step, step
        own, since_last = (time / steps for time in times), self._clock.stretch()
        self._rows.append([step, stretch, *[int(time * 1e6) for time in (*own, *since_last)]])
        self._steps_timed += 1
        if self._steps_timed == _STEPS_TO_FIND_WAITS:
            from . import wait_sampler

            self._sampler = wait_sampler.start_if_needed(self._clock)

    def take_figures(self) -> Message:
        clock, sampler, now = self._clock, self._sampler, monotonic()
        self._calls.install(waits=not sampler)  # a library may have been imported since
        rows, readings, self._rows, clock.readings = self._rows, clock.readings, [], 0
        rate = _EARLY_RATE if self._batches < _EARLY_BATCHES else _RATE
        if rows:
            rate = min(rate, max(_LEAST_RATE, _READINGS_PER_SECOND * len(rows) / readings))
        if self._batches:
            self._duty = rate * (now - self._batch_at) / max(1, self._steps)
        self._steps, self._batches, self._batch_at = 0, self._batches + 1, now
        if not rows:
            return {}
        return {
            "work": rows,
            "has_waits": clock.has_waited or bool(sampler),
            "sample_period": sampler.period if sampler else 0.0,
            "on_device": bool(sampler and sampler.on_device),
        }
