"""The standard streams of a rank while it is at a debugger's prompt."""

from __future__ import annotations

import _thread
import contextlib
import os
import select
import stat
import sys
from typing import Any


class PromptOutput:
    """Stands for sys.stdout or sys.stderr. What other threads write goes where it went before."""

    def __init__(self, streams: PromptStreams, original: Any) -> None:
        self._streams, self._original = streams, original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def write(self, text: str) -> int:
        streams = self._streams
        if _thread.get_ident() == streams.thread:
            streams.write(text)
        elif self._original is sys.__stdout__ and (stdout := streams.saved.get(1)):
            _write(stdout, text)
        else:
            self._original.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            self._original.flush()

    def isatty(self) -> bool:
        """A pager would read its keys from another terminal."""
        return False

    # `input` leaves the line to readline only if these are the process's own stdout.
    encoding, errors = "utf-8", "backslashreplace"

    def fileno(self) -> int:
        return 1


class PromptStreams:
    """This thread's output waits until it is known where the prompt is: on a terminal, or on a pipe."""

    def __init__(self) -> None:
        self.thread: int | None = _thread.get_ident()
        self.saved: dict[int, int] = {}  # the rank's own stdin and stdout, while the terminal stands for them
        self.label = ""
        self._originals = sys.stdin, sys.stdout, sys.stderr
        self._waiting: list[str] | None = []
        self.is_mid_line = False
        self.stdout = PromptOutput(self, sys.stdout)
        sys.stdout, sys.stderr = self.stdout, PromptOutput(self, sys.stderr)

    def write(self, text: str) -> None:
        if self.saved:
            lines = text.splitlines(keepends=True)
            _write(1, self.label * bool(lines and not self.is_mid_line) + self.label.join(lines))
            self.is_mid_line = not text.endswith("\n") if text else self.is_mid_line
        elif self._waiting is not None:
            self._waiting.append(text)
        else:
            with contextlib.suppress(OSError, ValueError, AttributeError):
                self._originals[1].write(text)
                self._originals[1].flush()

    def labelled(self, prompt: str) -> str:
        """For one that readline writes, and that the user's Enter ends."""
        was_mid_line, self.is_mid_line = self.is_mid_line, False
        return prompt if was_mid_line or prompt.startswith(self.label) else self.label + prompt

    def discard(self) -> None:
        self._waiting = None

    def use_own(self) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting:
            self.write("".join(waiting))

    def use_terminal(self, fd: int, label: str) -> None:
        """Line editing, history and completion are then readline's, as they are without a launcher."""
        self.stdout.flush()
        self.label, self.saved = label, {number: os.dup(number) for number in (0, 1)}
        for number in self.saved:
            os.dup2(fd, number)
        os.close(fd)
        sys.stdin = open(0, encoding="utf-8", errors="surrogateescape", closefd=False)  # noqa: SIM115
        self.use_own()

    def close(self) -> None:
        self.use_own()
        self.stdout.flush()
        self.thread, saved, self.saved = None, self.saved, {}
        for number, fd in saved.items():
            os.dup2(fd, number)
            os.close(fd)
        sys.stdin, sys.stdout, sys.stderr = self._originals


class PipedCommands:
    """A pipe or a file on rank 0's stdin, which drives pdb as it does without a launcher."""

    was_used = False  # by any prompt

    def __init__(self) -> None:
        self._stdin, self._line = sys.stdin, ""

    @staticmethod
    def exist() -> bool:
        try:
            return not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)
        except (OSError, ValueError, AttributeError):
            return False

    def read(self, other: int) -> str | None:
        """A line, or an empty one at the end. None as soon as `other` can be read."""
        fd, was_ready = self._stdin.fileno(), False
        while True:
            more = self._read_without_waiting(
                fd
            )  # Python's buffer may hold lines that the pipe no longer has
            self._line += more
            if self._line.endswith("\n") or (was_ready and not more):
                line, self._line = self._line, ""
                PipedCommands.was_used |= bool(line)
                return line
            poller = select.poll()
            poller.register(fd, select.POLLIN)
            poller.register(other, select.POLLIN)
            if other in dict(poller.poll()):
                return None
            was_ready = True

    def _read_without_waiting(self, fd: int) -> str:
        blocking = os.get_blocking(fd)
        os.set_blocking(fd, False)
        try:
            return self._stdin.readline()
        except BlockingIOError:
            return ""
        finally:
            os.set_blocking(fd, blocking)


def _write(fd: int, text: str) -> None:
    data = text.encode(errors="backslashreplace")
    with contextlib.suppress(OSError):  # the agent has ended the prompt
        while data:
            data = data[os.write(fd, data) :]
