"""Runs the checks one by one, each job under a time limit and with its output kept."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jobs.own_device import VARIABLE
from measure import JOBS

from accelerator_checks.machine import FRAMEWORKS, Machine
from support.jobs import DLAUNCH, ROOT, Job

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"
LEFT_OUT, NO_TIME, INTERRUPTED = "left out by --only", "--timeout was used up", "interrupted"
GRACE = 5  # seconds, from TERM to KILL
_LEAST_SECONDS = 5
_IMPORTED_BY_RANKS = (JOBS, ROOT / "tests/collectives/programs", ROOT / "tests/programs/state")


class Failed(Exception):
    """The first line is the reason; all of it goes into the check's output."""


class NotRun(Exception):
    """This machine cannot show it."""


class Check(NamedTuple):
    group: str  # as --only takes it
    title: str
    framework: str  # that it needs, if any
    run: Callable[[Trial], str]  # gives what it saw


class Outcome(NamedTuple):
    check: Check
    result: str
    text: str  # what was seen, or the reason
    output: Path | None = None
    ranks: int = 0
    figures: str = ""  # a table of its own


class Trial:
    """One check's jobs."""

    def __init__(self, machine: Machine, framework: str, output: Path, deadline: float, most: float) -> None:
        self.machine, self.framework, self.output = machine, framework, output
        self.report_path = output.with_suffix(".json")
        self.ranks = 0  # of its largest job
        self.figures = ""
        self._deadline, self._most = deadline, most

    def seconds(self) -> float:
        """That the next job may take."""
        if (left := self._deadline - time.monotonic()) < _LEAST_SECONDS:
            raise NotRun(NO_TIME)
        return min(left, self._most)

    def late(self, seconds: float) -> Exception:
        """A job that did not get its whole time has not failed."""
        return NotRun(NO_TIME) if seconds < self._most else Failed(f"still running after {seconds:.0f} s")

    def launcher(self, ranks: int) -> list[str]:
        """dlaunch lets no two ranks share a device, so then they choose their own."""
        self.ranks = max(self.ranks, ranks)
        kind = self.machine.kind if ranks <= len(self.machine.devices) else "cpu"
        return [*DLAUNCH, "--nproc", str(ranks), "--device", kind, "--grace", f"{GRACE}s"]

    def environment(self) -> dict[str, str]:
        path = os.pathsep.join(map(str, filter(None, [*_IMPORTED_BY_RANKS, os.environ.get("PYTHONPATH")])))
        return {"PYTHONPATH": path, VARIABLE: "1" if self.machine.devices else ""}

    def note(self, text: str) -> None:
        with self.output.open("a") as file:
            print(text, file=file)

    def report(self) -> dict[str, Any]:
        """Of the last job."""
        return json.loads(self.report_path.read_text()) if self.report_path.exists() else {}

    @contextlib.contextmanager
    def started(self, *arguments: object, ranks: int = 0, **variables: str) -> Iterator[Job]:
        job_id, seconds, is_late = uuid.uuid4().hex[:8], self.seconds(), threading.Event()
        command = [*self.launcher(ranks or self.machine.ranks), "--job-id", job_id]
        command += map(str, ["--report", self.report_path, *arguments])
        variables |= self.environment()
        self.note(shlex.join(["env", *map("=".join, variables.items()), *command]))
        job = Job(command=command, env=variables, cwd=self.output.parent)

        def stop() -> None:
            is_late.set()
            with contextlib.suppress(subprocess.TimeoutExpired), self.output.open("a") as file:
                subprocess.run([*DLAUNCH, "stacks", job_id], stdout=file, stderr=file, timeout=2 * GRACE)
            job.process.kill()  # its guardian ends the ranks

        timer = threading.Timer(seconds, stop)
        try:
            with job:
                timer.start()
                yield job
        except (Failed, SystemExit):  # the benchmarks' way to fail
            if is_late.is_set():
                raise self.late(seconds) from None
            if (cause := self.report().get("cause")) and cause["kind"] != "stopped":
                raise Failed(_reason(cause)) from None
            raise
        finally:
            timer.cancel()
            self.note(job.output)

    def launch(self, *arguments: object, ranks: int = 0, **variables: str) -> str:
        """The standard output of a job that must succeed."""
        with self.started(*arguments, ranks=ranks, **variables) as job:
            succeed(job)
        return job.stdout


def succeed(job: Job) -> None:
    if status := job.wait(None):
        raise Failed(f"dlaunch ended with status {status}: {_last_line(job.stderr)}")


def _reason(cause: dict[str, Any]) -> str:
    who = "" if cause["rank"] is None else f"rank {cause['rank']} "
    return textwrap.shorten(who + cause["message"].partition("\n")[0], 200, placeholder=" ...")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def run_all(
    checks: Sequence[Check],
    groups: Collection[str],
    machine: Machine,
    folder: Path,
    deadline: float,
    job_seconds: float,
) -> list[Outcome]:
    outcomes: list[Outcome] = []
    with contextlib.suppress(KeyboardInterrupt):
        for check in checks:
            if check.group not in groups:
                outcomes.append(Outcome(check, NOT_RUN, LEFT_OUT))
                continue
            output, began = folder / f"{len(outcomes) + 1:02}-{check.group}.log", time.monotonic()
            trial = Trial(machine, check.framework, output, deadline, job_seconds)
            outcomes.append(last := _run(check, trial))
            if last.result != NOT_RUN:
                print(f"{check.title}: {last.result} in {time.monotonic() - began:.0f} s", file=sys.stderr)
    return outcomes + [Outcome(check, NOT_RUN, INTERRUPTED) for check in checks[len(outcomes) :]]


def _run(check: Check, trial: Trial) -> Outcome:
    try:
        if framework := trial.machine.frameworks.get(check.framework):
            if framework.lacks:
                raise NotRun(framework.lacks)
            if fault := framework.fault:
                raise Failed(f"{FRAMEWORKS[check.framework]} does not load: {_last_line(fault)}\n{fault}")
        result, text = PASSED, check.run(trial)
    except NotRun as reason:
        return Outcome(check, NOT_RUN, str(reason))
    except (Failed, SystemExit) as reason:
        trial.note(str(reason))
        result, text = FAILED, str(reason).partition("\n")[0].rstrip(":")
    except Exception as error:  # the other checks must still get their turn
        trial.note(traceback.format_exc())
        result, text = FAILED, f"the check itself raised {error!r:.200}"
    return Outcome(check, result, text, trial.output, trial.ranks, trial.figures)
