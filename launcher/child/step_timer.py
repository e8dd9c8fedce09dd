"""Splits a rank's steps into its own work and its waiting for others, and gathers them for the agent.

Where steps are short it times only some. All ranks choose by the step's number, and so time the same ones.
"""

from __future__ import annotations

from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .channel import Message
    from .wait_sampler import WaitSampler

_READING_COST, _BUDGET = 8e-6, 0.003  # of timing one call; the share of a step that all timing may take
_MOST_ROWS = 256
_GOLDEN = 0.6180339887498949  # its multiples keep in step with no period
_STEPS_TO_FIND_WAITS = 3


class StepTimer:
    """A listener of the step counter. It does nothing until the first step has finished."""

    def __init__(self) -> None:
        self._has_started = self._is_timing = False
        self._step = self._steps_seen = 0
        self._duty = 1.0  # the share of the steps that are timed
        self._rows: list[list[int]] = []
        self._sampler: WaitSampler | None = None

    def _start(self) -> None:
        from .clocks import StepClock
        from .timed_calls import TimedCalls

        self._clock = StepClock()
        self._calls, self._has_started = TimedCalls(self._clock), True

    def step_finished(self, step: int, now: float) -> None:
        was_timing = self._is_timing
        self._is_timing = step * _GOLDEN % 1 < self._duty and len(self._rows) < _MOST_ROWS
        if not (was_timing or self._is_timing):
            return
        if not self._has_started:
            self._start()
            now = monotonic()
        times = self._clock.lap(now, goes_on=self._is_timing, is_sampled=bool(self._sampler))
        if was_timing and step > self._step:
            self._add_row(step, times)
        self._step = step
        self._calls.set_active(self._is_timing and not self._sampler)

    def _add_row(self, step: int, times: tuple[float, ...]) -> None:
        """In microseconds."""
        scale = 1e6 / (step - self._step)
        self._rows.append([step, *[int(time * scale) for time in times]])
        self._steps_seen += 1
        if self._steps_seen == _STEPS_TO_FIND_WAITS:
            from . import wait_sampler

            self._sampler = wait_sampler.start_if_needed(self._clock)

    def take_figures(self) -> Message:
        clock, sampler = self._clock, self._sampler
        self._calls.install(waits=not sampler)  # a library may have been imported since
        rows, readings, self._rows, clock.readings = self._rows, clock.readings, [], 0
        if not rows:
            self._duty = min(1.0, 4 * self._duty)  # the steps may have become much longer
            return {}
        self._duty = _BUDGET * sum(row[1] for row in rows) / 1e6 / (_READING_COST * readings)
        return {
            "work": rows,
            "has_waits": clock.has_waited or bool(sampler),
            "sample_period": sampler.period if sampler else 0.0,
            "on_device": bool(sampler and sampler.on_device),
        }
