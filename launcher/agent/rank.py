"""One rank's process, as its agent sees it."""

from __future__ import annotations

import contextlib
import os
import signal
from dataclasses import dataclass, field

from dlaunch.launcher.agent.rank_monitor import RankMonitor
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.output.stream import RankStream


@dataclass
class Rank:
    number: int
    log: str
    streams: list[RankStream] = field(default_factory=list)  # stdout, stderr
    observer: RankMonitor | None = None  # of a Python rank
    pid: int | None = None
    status: int | None = None  # an exit code, or minus a signal's number
    failure: Failure | None = None
    told_to_stop: bool = False

    @property
    def is_running(self) -> bool:
        return self.pid is not None and self.status is None

    def send(self, signum: int, *, to_group: bool) -> None:
        if self.pid is not None and self.status is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                try:
                    os.kill(-self.pid if to_group else self.pid, signum)
                except ProcessLookupError:  # it is about to make its group
                    os.kill(self.pid, signum)

    def wake(self) -> None:
        """A stopped process handles no signal."""
        self.send(signal.SIGCONT, to_group=True)

    def last_lines(self) -> list[str]:
        """Of stderr; of stdout if stderr has none."""
        for stream in self.streams:
            stream.drain()
        stdout, stderr = self.streams
        return stderr.tail() or stdout.tail()

    def recent_output(self) -> list[str]:
        """The last lines of both streams, the one that spoke last at the end."""
        streams = sorted(self.streams, key=lambda stream: stream.last_output)
        return [line for stream in streams for line in stream.tail()[-10:]]

    def close(self) -> None:
        for stream in self.streams:
            stream.close()
        if self.observer:
            self.observer.close()
