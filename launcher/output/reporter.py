"""Tells the user what happens in the job."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable

from dlaunch.launcher import events, formatting
from dlaunch.launcher.failure import verdict
from dlaunch.launcher.failure.outcome import Outcome
from dlaunch.launcher.output.console import STDERR, Console
from dlaunch.launcher.rank_names import is_spawned
from dlaunch.launcher.steps import ledger

# Makes the subscriber that speaks for a launch. What it prints shares the console with the ranks' output.
Reporter = Callable[[Console], events.Subscriber]

# A wait this short is not worth a word.
_BRIEF = 0.5
# In a log, an unchanged wait is repeated this often.
_REMINDER = 30.0


class StatusReporter:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._loop = asyncio.get_running_loop()
        self._said: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._wait = self._wait_said = ""
        self._wait_began = self._said_at = 0.0
        self._start: events.AttemptStarted | None = None

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Waiting(text):
                self._wait = text
                if self._timer is None:
                    self._wait_began = self._loop.time()
                    self._timer = self._loop.call_later(_BRIEF, self._show_wait)
            case events.Joined(_, notes):
                self._stop_waiting()
                self._say_once(*notes)
            case events.Notice(text) | events.Slowed(text):
                self._say_once(text)
            case events.LoginsPending(text) | events.RankRestarted(text):
                self._console.say(text)
            case events.AttemptStarted():
                self._start = event
                self._console.say(describe_start(event))
            case events.AttemptFailed(outcome):
                self._say_verdict(outcome, verdict.of_attempt(outcome, after_output=True))
            case events.Stalled(text):
                self._console.say(text, alarm=True)
            case events.HostFailed(failure):
                warning = formatting.printable(f"warning: {failure.message}; going on without it")
                lines = [warning, *failure.detail.splitlines()]
                self._console.say("\n  ".join(filter(None, [*lines, failure.hint])))
            case events.JobEnded(job_id, outcome):
                self._stop_waiting()
                self._say_verdict(outcome, verdict.of_job(job_id, outcome, after_output=True))
                if outcome.progress:
                    alone = (
                        outcome.rank_restarts
                        and f"; {formatting.count(outcome.rank_restarts, 'restart')} of a rank"
                    )
                    self._console.say(f"job {job_id} ran {ledger.describe(outcome.progress)}{alone or ''}")

    def _say_verdict(self, outcome: Outcome, text: str) -> None:
        """It is the same on every node, so a traceback that only another node has shown goes before it."""
        if cause := outcome.cause:
            start = self._start
            was_spawned_here = is_spawned(cause) and cause.host == os.uname().nodename
            is_ours = start and (start.node_rank is None or cause.rank in start.ranks or was_spawned_here)
            if cause.shown and not is_ours:
                self._console.say(verdict.of_traceback(cause))
            self._console.say(text, alarm=cause.kind != "stopped")

    def _say_once(self, *texts: str) -> None:
        for text in texts:
            if text not in self._said:
                self._said.add(text)
                self._console.say(text)

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._wait_said = None, ""
        self._console.show_status("")

    def _show_wait(self) -> None:
        now = self._loop.time()
        waited = now - self._wait_began
        text = f"waiting ({formatting.duration(round(waited))}): {self._wait}"
        if self._console.is_terminal(STDERR):
            status, _, advice = text.partition("\n")
            if advice:
                self._say_once(advice)
            self._console.show_status(status)
        elif self._wait != self._wait_said or now - self._said_at >= max(_REMINDER, waited / 2):
            self._console.say(text)
            self._wait_said, self._said_at = self._wait, now
        self._timer = self._loop.call_later(1.0, self._show_wait)


def describe_start(start: events.AttemptStarted) -> str:
    shape = f"{formatting.count(start.world_size, 'rank')} on {formatting.count(start.nnodes, 'node')}"
    if start.nnodes > 1 and start.node_rank is not None:
        shape += f" (this is node {start.node_rank}, with {start.names.describe(*start.ranks)})"
    threads = f"{start.threads} thread{'' if start.threads == '1' else 's'} each"
    how = f"preloaded {', '.join(start.preloaded)}" if start.preloaded else "fresh processes"
    attempt = f", attempt {start.attempt + 1}" if start.attempt else ""
    if start.roles:
        return f"job {start.job_id}{attempt}: {shape}, {threads}: {', '.join(start.roles)}"
    return f"job {start.job_id}{attempt}: {shape}, {start.device}, {threads}, {how}"
