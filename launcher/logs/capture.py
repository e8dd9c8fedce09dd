"""Makes chunks of what passes through a console."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from dlaunch.launcher import events, formatting
from dlaunch.launcher.logs import chunks
from dlaunch.launcher.logs.chunks import Chunk
from dlaunch.launcher.output.console import STDERR


class Capture:
    """A console's `copy`."""

    def __init__(
        self, keep: Callable[[Chunk], None], publish: events.Subscriber, *, is_only: bool, shares_logs: bool
    ) -> None:
        self._keep, self._publish = keep, publish
        self.is_only, self._shares_logs = is_only, shares_logs
        self._logs: set[str] = set()
        self.begin_attempt(-1)

    def begin_attempt(self, attempt: int) -> None:
        self._attempt, self._began = attempt, time.monotonic()

    def stamp(self, flags: int, label: bytes = b"", prefix: bytes = b"", data: bytes = b"") -> Chunk:
        return Chunk(self._attempt, time.monotonic() - self._began, flags, label, prefix, data)

    def say(self, text: str) -> None:
        data = "\n".join(formatting.own_lines(text)).encode(errors="backslashreplace")
        self._keep(self.stamp(chunks.IS_OWN | chunks.IS_STDERR, data=data[: chunks.MAX_DATA - 1] + b"\n"))

    def open(
        self, stream: int, label: str, prefix: bytes, log: str, *, shown: bool
    ) -> Callable[[bytes], None]:
        if log and log not in self._logs:  # both streams may have the same
            self._logs.add(log)
            file = events.LogFile(log, self._attempt, label, stream, os.fsdecode(prefix), self._shares_logs)
            self._publish(file)
        flags = (chunks.IS_STDERR if stream == STDERR else 0) | (
            chunks.IS_HIDDEN if label and not shown else 0
        )
        names = os.fsencode(label)[: chunks.MAX_NAME], prefix[: chunks.MAX_NAME]
        continues = 0

        def copy(data: bytes) -> None:
            nonlocal continues
            for at in range(0, len(data) or bool(continues), chunks.MAX_DATA):
                part = data[at : at + chunks.MAX_DATA]
                self._keep(self.stamp(flags | continues, *names, part))
                continues = 0 if part[-1:] in (b"", b"\n") else chunks.CONTINUES

        return copy
