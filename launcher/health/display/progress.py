"""What the check is doing, on stderr: one live line on a terminal, and otherwise a line now and then."""

from __future__ import annotations

import threading
import time

from rich.console import Console
from rich.live import Live
from rich.text import Text

from dlaunch.launcher.control.display import console as plain_console
from dlaunch.launcher.formatting import duration
from dlaunch.launcher.health.display.summary import one_line
from dlaunch.launcher.health.findings import CheckProgress

_BAR_WIDTH = 20
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 30.0


class ProgressDisplay:
    """A context manager. `update` may be called from any thread, however often."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or plain_console(stderr=True)
        self._start = time.monotonic()
        self._progress: CheckProgress | None = None
        self._ended = threading.Event()
        self._printer = threading.Thread(target=self._print_periodically, name="progress", daemon=True)
        self._live: Live | None = None

    def __enter__(self) -> ProgressDisplay:
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = Live(
                console=self._console, get_renderable=self._line, transient=True, redirect_stdout=False
            )
            self._live.start()
            self._console.show_cursor()  # a kill must not leave it hidden
        else:
            self._printer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._live:
            self._live.stop()
        else:
            self._printer.join()

    def update(self, progress: CheckProgress) -> None:
        first = self._progress is None
        self._progress = progress
        if first and not self._live:
            self._print(progress)

    def _line(self) -> Text:
        progress = self._progress or CheckProgress("starting", 0, 0)
        filled = min(_BAR_WIDTH * progress.done // progress.total, _BAR_WIDTH) if progress.total > 0 else 0
        done, left = "━─" if self._console.encoding.startswith("utf") else "#-"
        return Text.assemble(
            (done * filled, "cyan"),
            (left * (_BAR_WIDTH - filled), "dim"),
            (f" {time.monotonic() - self._start:3.0f}s ", "dim"),
            one_line(progress.stage),
            no_wrap=True,
            overflow="crop",
        )

    def _print_periodically(self) -> None:
        """By the clock and not by the update, or a stage that hangs could go unnamed."""
        pause = _FIRST_PAUSE
        while not self._ended.wait(pause):
            if self._progress:
                self._print(self._progress, f" ({duration(time.monotonic() - self._start)} so far)")
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _print(self, progress: CheckProgress, remark: str = "") -> None:
        self._console.print(Text(f"dlaunch: health check: {one_line(progress.stage)}{remark}"))
