"""What the agent says while the job runs."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence

from dlaunch.launcher import formatting
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.config.preload import packages_of
from dlaunch.launcher.output.console import STDERR, Console
from dlaunch.launcher.remote.protocol import Event, Topic
from dlaunch.launcher.rendezvous.messages import Assignment

# A wait this short is not worth a word.
_BRIEF = 0.5
# In a log, an unchanged wait is repeated this often.
_REMINDER = 30.0


class Narrator:
    def __init__(self, config: JobConfig, console: Console, env: Mapping[str, str]) -> None:
        self._config, self._console, self._threads = config, console, env["OMP_NUM_THREADS"]
        self._loop = asyncio.get_running_loop()
        self._noted: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._stalls = 0
        self._wait = self._wait_said = ""
        self._wait_began = self._said_at = 0.0

    def _say(self, topic: Topic, key: object, text: str) -> None:
        """A first launcher shows only one of its nodes' texts with the same topic and key."""
        if mark := self._config.relay_mark:
            self._console.lines(STDERR, None, b"", [Event(topic, text, str(key)).line(mark)])
        else:
            self._console.say(text, alarm=topic == "restart")

    def note(self, notes: Sequence[str]) -> None:
        """Say each thing once."""
        for note in notes:
            if note not in self._noted:
                self._noted.add(note)
                self._say("note", note, note)

    def starting(self, place: Assignment, preloaded: list[str], preload_problem: str) -> None:
        config, preload = self._config, self._config.preload
        shape = f"{formatting.count(place.world_size, 'rank')} on {formatting.count(place.nnodes, 'node')}"
        if place.nnodes > 1 and not config.relay_mark:
            here = range(place.first_rank, place.first_rank + config.nproc)
            shape += f" (this is node {place.node_rank}, with {formatting.ranks(here)})"
        threads = f"{self._threads} thread{'' if self._threads == '1' else 's'} each"
        packages = packages_of(preloaded)
        start = f"preloaded {', '.join(packages)}" if packages else "fresh processes"
        attempt = f", attempt {place.attempt + 1}" if place.attempt else ""
        text = f"job {config.job_id}{attempt}: {shape}, {config.device}, {threads}, {start}"
        self._say("start", place.attempt, text)
        if config.device_notice:
            self.note([config.device_notice])
        if preload_problem and (config.verbose or not preload.auto):
            dropped = [name for name in preload.packages if name not in packages]
            self.note([f"not preloading {', '.join(dropped)}: {preload_problem}"])
        elif config.verbose:
            self.note([f"preloading {'stops' if packages else 'nothing'}: {preload.reason}"])

    def checking(self) -> None:
        """A first launcher takes it as the cue to let the spares join."""
        if self._config.relay_mark:
            self._say("check", "", "")

    def restarting(self, attempts: int, verdict: str) -> None:
        self._say("restart", attempts, verdict)

    def stalled(self, text: str) -> None:
        self._stalls += 1
        self._say("restart", f"stall {self._stalls}", text)

    @property
    def waits_for(self) -> str:
        return f"waiting: {self._wait}" if self._timer else ""

    def waiting(self, text: str) -> None:
        self._wait = text
        if self._timer is None:
            self._wait_began = self._loop.time()
            self._timer = self._loop.call_later(_BRIEF, self._show_wait)

    def stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._wait_said = None, ""
        self._console.show_status("")

    def _show_wait(self) -> None:
        now = self._loop.time()
        text = f"waiting ({formatting.duration(round(now - self._wait_began))}): {self._wait}"
        if self._console.is_terminal(STDERR):
            self._console.show_status(text)
        elif self._wait != self._wait_said or now - self._said_at >= max(
            _REMINDER, (now - self._wait_began) / 2
        ):
            self._say("wait", self._wait, text)
            self._wait_said, self._said_at = self._wait, now
        self._timer = self._loop.call_later(1.0, self._show_wait)
