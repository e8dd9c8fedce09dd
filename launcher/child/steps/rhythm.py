"""Finds steps in a rank's collectives, where that is clear. It has no clock and no hooks.

A place in the script has a rhythm when its calls repeat: the rank works, then makes the same number of calls
with the same shapes. The place with the most repetitions counts, so that logging and evaluation do not.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Hashable

LEAST_WORK = 0.0005  # seconds between the calls of two steps. A loop over tensors needs less.
LEAST_STEPS = 6
_MOST_CALLS = 2048  # in which a place must show its rhythm
_LONGEST_STEP = _MOST_CALLS // (LEAST_STEPS - 1)
_MOST_PLACES = 256
_STEPS_CHECKED = 64  # until then, a call of another shape shows that the true step is longer


class _Place:
    def __init__(self, now: float, work: float) -> None:
        self.first_at, self._work = now, work
        self._calls = self._period = 0  # the calls of a step, once that is known
        self._shapes: list[Hashable] = []
        self._gaps: list[float] = []  # the rank's own work before each call
        self._next_try = LEAST_STEPS

    @property
    def steps(self) -> int:
        return self._period and -(-self._calls // self._period)

    def call(self, shape: Hashable, work: float) -> None:
        self._calls = calls = self._calls + 1
        if calls > _MOST_CALLS or 0 < self._period * _STEPS_CHECKED < calls:
            return
        if self._period and shape != self._shapes[-self._period]:
            self._period, self._next_try = 0, calls
        self._shapes.append(shape)
        self._gaps.append(work - self._work)
        self._work = work
        if not self._period and calls >= self._next_try:
            self._period, self._next_try = _period(self._shapes, self._gaps), calls + 1 + calls // 16


def _period(shapes: list[Hashable], gaps: list[float]) -> int:
    """The shortest that fits the shapes and the pauses, or 0."""
    longest = (len(shapes) - 1) // (LEAST_STEPS - 1)
    alike = (n for n in range(1, longest + 1) if shapes[n] == shapes[0] and shapes[n:] == shapes[:-n])
    if not (size := next(alike, 0)):
        return 0
    # Equal layers repeat their shapes within a step. These tell whether work came before each repetition.
    worked = [True] + [sum(gaps[at - size + 1 : at + 1]) >= LEAST_WORK for at in range(size, len(gaps), size)]
    for count in range(1, longest // size + 1):
        if worked[count] and sum(firsts := worked[::count]) >= 0.9 * len(firsts):
            # A busy host makes pauses too, but not at the same call of most steps.
            rest = (worked[at::count] for at in range(1, count))
            return count * size if all(2 * sum(others) <= len(others) for others in rest) else 0
    return 0


class Rhythm:
    def __init__(self) -> None:
        self._places: dict[Hashable, _Place] = {}
        self._work = 0.0
        self.steps = 0  # it falls when a rhythm turns out to be false
        self.first_at = 0.0
        self._last_shape: Hashable = None
        self._repeats = 0  # of the shape before, since the rank last worked

    @property
    def is_bare_loop(self) -> bool:
        """Equal reductions with no work between them, more than any step has: this is no training."""
        return self._repeats >= _LONGEST_STEP

    def call(self, where: Hashable, shape: Hashable, worked: float, now: float) -> None:
        """`worked` is the time since the call before it returned."""
        self._work += worked
        is_repeat = shape is not None and shape == self._last_shape
        self._last_shape, self._repeats = shape, self._repeats + is_repeat if worked < LEAST_WORK else 0
        if (place := self._places.get(where)) is None:
            if len(self._places) >= _MOST_PLACES:
                return
            place = self._places[where] = _Place(now, self._work)
        before = place.steps
        place.call(shape, self._work)
        if place.steps < before:
            self.steps, place = 0, max(self._places.values(), key=lambda each: each.steps)
        if place.steps > self.steps:
            self.steps, self.first_at = place.steps, place.first_at
