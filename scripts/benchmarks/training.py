"""Runs the jobs/ddp_*.py, hears of their steps, and kills their ranks. The monotonic clock is a machine's."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO, NamedTuple, TypeVar

from measure import COMMAND_SECONDS, JOBS, program, user_environment

T = TypeVar("T")

ENDLESS = 10**9
_RESTARTS = ["--max-restarts", "1000"]


class Step(NamedTuple):
    rank: int
    pid: int
    count: float  # of steps finished
    time: float
    saving: float = 0.0  # the seconds that this rank's last checkpoint took


def dlaunch(ranks: int, cache: str) -> list[str]:
    """`cache` is where it remembers a script's imports."""
    return ["env", f"XDG_CACHE_HOME={cache}", program("dlaunch"), "--nproc", str(ranks), *_RESTARTS]


def torchrun(ranks: int, python: str = sys.executable) -> list[str]:
    # Without the variable its restarted ranks read the addresses of the dead ones.
    command = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", python, "-m", "torch.distributed.run"]
    return [*command, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks), *_RESTARTS]


def with_checkpoint(steps: int, every: int) -> list[str]:
    return [str(JOBS / "ddp_checkpoint.py"), str(steps), str(every), "."]


def with_state(steps: int) -> list[str]:
    return [str(JOBS / "ddp_state.py"), str(steps)]


class Training(contextlib.ExitStack):
    """The commands of one job, in an empty folder."""

    def __init__(self, ranks: int, *commands: Sequence[str]) -> None:
        super().__init__()
        self.ranks, self.began = ranks, time.monotonic()
        self.steps: list[Step] = []
        self._output: list[str] = []
        self._news = threading.Condition()
        folder = self.enter_context(tempfile.TemporaryDirectory(prefix="dlaunch-benchmark-"))
        self._processes = [self._start(command, folder) for command in commands]

    def _start(self, command: Sequence[str], folder: str) -> subprocess.Popen[str]:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=user_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        threading.Thread(target=self._read, args=(process.stdout,), daemon=True).start()
        self.callback(process.wait, COMMAND_SECONDS)
        self.callback(process.terminate)  # not kill: a launcher must get to stop its ranks
        return process

    def _read(self, stream: IO[str]) -> None:
        for line in stream:
            with self._news:
                self._output.append(line)
                self.steps += [Step(*json.loads(text)) for text in re.findall(r"finished (\[.*?\])", line)]
                self._news.notify()

    def _until(self, condition: Callable[[], T | None], what: str) -> T:
        deadline = time.monotonic() + COMMAND_SECONDS
        with self._news:
            while not (result := condition()):
                has_ended = any(process.poll() is not None for process in self._processes)
                if (not self._news.wait(1) and has_ended) or time.monotonic() > deadline:
                    sys.exit(f"{what} did not come about:\n{''.join(self._output[-60:])}")
        return result

    def first(self, is_wanted: Callable[[Step], bool]) -> Step:
        return self._until(lambda: next(filter(is_wanted, self.steps), None), "a step")

    def first_on_all(self, is_wanted: Callable[[Step], bool] = lambda step: True) -> Step:
        """Of each rank's first such step, the one that ended last."""
        firsts = [
            self.first(lambda step, rank=rank: step.rank == rank and is_wanted(step))
            for rank in range(self.ranks)
        ]
        return max(firsts, key=lambda step: step.time)

    def kill(self, rank: int) -> Callable[[Step], bool]:
        """Returns the test for a step by a process that had finished none by now."""
        steps = list(self.steps)
        os.kill(next(step.pid for step in reversed(steps) if step.rank == rank), signal.SIGKILL)
        known = {step.pid for step in steps}
        return lambda step: step.pid not in known

    def finish(self) -> None:
        if any(process.wait(COMMAND_SECONDS) for process in self._processes):
            sys.exit(f"the job failed:\n{''.join(self._output[-60:])}")
