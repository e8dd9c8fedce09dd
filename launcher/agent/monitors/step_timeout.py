"""`--step-timeout`: whether an attempt has gone too long without a step. The stall monitor asks the nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from dlaunch.launcher import events, formatting
from dlaunch.launcher.agent.attempt import Attempt
from dlaunch.launcher.failure import stalls
from dlaunch.launcher.failure.views import RankView
from dlaunch.launcher.rank_names import is_spawned

_SOURCES = "Steps are those of dlaunch.State, of torch's or Paddle's optimizer, or of regular collectives"
NEVER_GUARDED = f"warning: no step was counted, so --step-timeout did not guard this job. {_SOURCES}"
_UNGUARDED = f"warning: no step has been counted yet, and --step-timeout begins with the first. {_SOURCES}"
# A restart may take longer than the first start, to read a checkpoint. But it must not hang for ever.
_TIMEOUTS_TO_RESTART, _STARTS_TO_RESTART = 5, 2


class StepTimeout:
    def __init__(
        self, timeout: float | None, attempt: Attempt, publish: Callable[[events.Notice], None]
    ) -> None:
        self.seconds, self._attempt, self._publish = timeout or math.inf, attempt, publish
        self._start_limit = math.inf
        self._has_warned = False
        if attempt.steps.progress().source:
            starts = _STARTS_TO_RESTART * attempt.steps.longest_start
            self._start_limit = _TIMEOUTS_TO_RESTART * self.seconds + starts

    def is_warning_due(self, own: Sequence[RankView]) -> bool:
        return not self._has_warned and self._starting_for(own) >= self.seconds

    def watch(self, own: Sequence[RankView]) -> None:
        """Says once that the timeout is not yet in force."""
        if not self.is_warning_due(own):
            return
        self._has_warned, text = True, _UNGUARDED
        if self._start_limit < math.inf:
            number, limit = self._attempt.assignment.attempt + 1, formatting.duration(self._start_limit)
            text = f"attempt {number} has not finished a step yet; --step-timeout gives its start {limit}"
        self._publish(events.Notice(text))

    def symptom(self, ranks: Sequence[RankView]) -> str:
        """Empty unless these ranks give a reason to end the attempt."""
        if (waited := stalls.stepless_for(ranks)) >= self.seconds:
            return f"no step has finished for {formatting.duration(waited)} (--step-timeout)"
        if (waited := self._starting_for(ranks)) >= self._start_limit:
            return f"no step has finished {formatting.duration(waited)} after the restart (--step-timeout)"
        return ""

    def _starting_for(self, ranks: Sequence[RankView]) -> float:
        """0 once any rank has finished a step."""
        if self._attempt.steps.has_counted or any(rank.pace or rank.state == "debugger" for rank in ranks):
            return 0.0
        return min(
            (rank.since_step for rank in ranks if rank.is_in_script and not is_spawned(rank)), default=0.0
        )
