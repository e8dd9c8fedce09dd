"""The one place in a rank where every source says that a step has finished."""

from __future__ import annotations

import atexit
import os
import sys
from time import monotonic

from . import step_page
from .step_page import DUE_SINCE, FINISHED, FIRST_AT, LAST_AT, RESUMED, REVISION, SOURCE, SOURCES, UNKNOWN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Protocol

    from ..channel import Message

    class StepListener(Protocol):
        """It is called on the thread that trains. One that raises is dropped."""

        def step_finished(self, step: int, now: float) -> None:
            """`step` steps are finished, at this `time.monotonic()`. The count may jump, or begin anew."""

        def take_figures(self) -> Message:
            """What it has gathered since the last call, under keys of its own, for the agent."""


_BATCH_PERIOD = 1.0


class StepCounter:
    def __init__(self) -> None:
        self.page = step_page.private()
        self.source = ""
        self.step = 0  # how many are finished
        self._resumed = 0
        self._is_connected = False
        self._listeners: list[StepListener] = []
        self._report: Callable[[Message], None] = lambda _: None
        self._next_batch = 0.0

    def connect(self, report: Callable[[Message], None] = lambda _: None) -> None:
        """Behind a shell script no runner does this, and the first step does."""
        self.page, self._report, self._is_connected = step_page.claim(), report, True
        os.register_at_fork(after_in_child=self._disconnect)
        atexit.register(self._expect_no_more)

    def subscribe(self, listener: StepListener) -> None:
        self._listeners = [*self._listeners, listener]

    def admits(self, source: str) -> bool:
        """False once a better source counts."""
        return SOURCES.index(source) >= SOURCES.index(self.source)

    def begin(self, source: str, resumed: int = UNKNOWN) -> None:
        """From now on `source` counts, from the number of steps that were finished before."""
        if not self._is_connected:
            self.connect()
        page = self.page
        self.source, self.step = source, max(resumed, 0)
        self._resumed = self.step
        page[FINISHED] = page[DUE_SINCE] = page[step_page.WEIGHTS] = page[step_page.HAS_DRIFTED] = 0
        page[REVISION] = page[REVISION] + 1 if page[SOURCE] == SOURCES.index(source) else 0
        page[RESUMED], page[SOURCE] = resumed, SOURCES.index(source)

    def finished(self, source: str, steps: int = 1, at: float = 0.0) -> None:
        """So many more steps have finished: now, or the first of them at the given time."""
        if source != self.source:
            return
        page, now = self.page, monotonic()
        if self.step == self._resumed:
            page[FIRST_AT] = at or now
        self.step = step = self.step + steps
        page[LAST_AT], page[DUE_SINCE], page[FINISHED] = now, now, step - self._resumed
        figures: Message = {}
        is_due = now >= self._next_batch
        for listener in self._listeners:
            try:
                listener.step_finished(step, now)
                if is_due:
                    figures.update(listener.take_figures())
            except Exception:  # watching never ends a job
                self._listeners = [other for other in self._listeners if other is not listener]
        if figures:
            self._report({**figures, "event": "steps", "step": step})
        if is_due:
            self._next_batch = now + _BATCH_PERIOD

    def _expect_no_more(self) -> None:
        self.page[DUE_SINCE] = 0

    def _disconnect(self) -> None:
        """The steps of a child that the rank forks are not the rank's."""
        self.page, self._listeners = step_page.private(), []


# The runner loads this folder under a name of its own, and dlaunch.State under the true one.
_first_copy = sys.modules.setdefault("_dlaunch_step_counter", sys.modules[__name__])
counter: StepCounter = getattr(_first_copy, "counter", None) or StepCounter()
