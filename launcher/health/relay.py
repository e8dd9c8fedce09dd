"""From the probers to the command that the user ran, by way of the job's ordinary output."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from dlaunch.launcher import codec
from dlaunch.launcher.health.findings import CheckProgress, Findings

_MARK = "dlaunch-health "
_PIECE = 1 << 16  # the launcher splits a longer line
_PATIENCE = 1.0


def tell_progress(progress: CheckProgress) -> None:
    print(f"\n{_MARK}progress - {codec.dumps(progress).decode()}", flush=True)


def tell_findings(sender: int, encoded: str) -> None:
    pieces = [f"piece {sender} {encoded[at : at + _PIECE]}" for at in range(0, len(encoded), _PIECE)]
    print("".join(f"\n{_MARK}{line}" for line in [*pieces, f"end {sender} "]), flush=True)


class Audience:
    """Hears the job's output in place of the user."""

    def __init__(self, on_progress: Callable[[CheckProgress], None]) -> None:
        self._on_progress = on_progress
        self._pieces: dict[str, list[str]] = {}
        self.findings: Findings | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Meanwhile descriptors 1 and 2 lead here."""
        saved, readers = {}, []
        for fd in (1, 2):
            saved[fd] = os.dup(fd)
            ours, theirs = os.pipe()
            os.dup2(theirs, fd)
            os.close(theirs)
            readers.append(threading.Thread(target=self._read, args=(ours,), daemon=True))
            readers[-1].start()
        try:
            yield
        finally:
            for fd, original in saved.items():
                os.dup2(original, fd)
                os.close(original)
            for reader in readers:
                reader.join(_PATIENCE)

    def _read(self, fd: int) -> None:
        with open(fd, encoding="utf-8", errors="replace") as lines:
            for line in lines:
                with contextlib.suppress(ValueError, OSError):  # cut short, or nobody reads our progress
                    self._hear(line.removesuffix("\n"))

    def _hear(self, line: str) -> None:
        if line.startswith("dlaunch: waiting"):
            self._on_progress(CheckProgress(line.removeprefix("dlaunch: "), 0, 1))
        if not line.startswith(_MARK) or self.findings:
            return
        kind, sender, text = line.removeprefix(_MARK).split(" ", 2)
        if kind == "progress":
            self._on_progress(codec.loads(CheckProgress, text.encode()))
        elif kind == "piece":
            self._pieces.setdefault(sender, []).append(text)
        elif kind == "end":
            self.findings = codec.loads(Findings, "".join(self._pieces.pop(sender, [])).encode())
