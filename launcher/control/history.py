"""`dlaunch list`: every run that has a record, with what tells it from the others."""

from __future__ import annotations

import shlex
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.table import Table
from rich.text import Text

from dlaunch.launcher import formatting
from dlaunch.launcher.config.redaction import MASK, masked
from dlaunch.launcher.control import display, lookup, snapshot
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.record.archive import Run

_JSON_VERSION = 1
_LATEST = 2**33  # a damaged record's time may be beyond any calendar
_STYLES = {"running": "green", "waiting": "green", "failed": "red", "died": "red", "stopped": "yellow"}


@dataclass(frozen=True)
class ListedRun:
    """As in the JSON, where fields are only ever added."""

    job_id: str
    run: str  # names this run to other commands, whatever others have its job's id
    state: snapshot.State
    exit_code: int | None
    cause: str
    command: str
    folder: str
    program: str
    roles: list[str]
    started: float
    duration: float
    steps: int | None
    attempts: int
    hosts: list[str]
    detached: bool


def recent_runs() -> list[ListedRun]:
    """Newest first."""
    runs, now, _ = lookup.own_runs("")
    return [_describe(run, now) for run in runs]


def as_json(runs: Sequence[ListedRun]) -> dict[str, Any]:
    return {"version": _JSON_VERSION, "jobs": list(map(asdict, runs))}


def table(runs: Sequence[ListedRun], *, one_line_each: bool) -> Table:
    """A terminal has no room for the cause beside the command, and a pipe wants both on one line."""
    shown = Table(box=None, pad_edge=False)
    for name in ("JOB", "STARTED", "STATE", "STEPS", "TIME"):
        shown.add_column(name, justify="right" if name in ("STEPS", "TIME") else "left", no_wrap=True)
    shown.add_column("COMMAND", overflow="fold")
    uses = Counter(run.job_id for run in runs)
    for run in runs:
        state = _state(run)
        command = Text(formatting.printable(run.command or run.program))
        if run.roles:
            command.append(formatting.printable(f"  ({', '.join(run.roles)})"), "dim")
        if run.cause:
            command.append("  # " if one_line_each else "\n")
            command.append(display.one_line(run.cause), _STYLES.get(state, ""))
        shown.add_row(
            Text(run.run if uses[run.job_id] > 1 else run.job_id),
            Text(time.strftime("%b %d %H:%M", time.localtime(min(max(run.started, 0), _LATEST)))),
            Text.assemble((state, _STYLES.get(state, ""))),
            Text("-" if run.steps is None else f"{run.steps:,}"),
            Text(formatting.duration(run.duration)),
            command,
        )
    return shown


def _describe(run: Run, now: float) -> ListedRun:
    job = snapshot.of_record(run, now)
    first = min(run.nodes, key=lambda node: (not node.entry.is_launcher, node.began)).entry
    cause = job.verdict.partition("\n")[0].removeprefix(f"job {job.job_id} ")
    return ListedRun(
        job.job_id,
        run.name,
        job.state,
        job.exit_code,
        masked(cause.removeprefix("failed: ").removeprefix("was ")),
        " ".join(word if _is_plain(word) else shlex.quote(word) for word in first.command),
        first.folder,
        job.program,
        list(dict.fromkeys(role for node in run.nodes for _, role in node.entry.roles)),
        run.began,
        job.elapsed or 0.0,
        job.progress.steps if job.progress.source else None,
        job.attempt + 1,
        sorted({node.host for node in job.nodes}),
        any(node.entry.is_detached for node in run.nodes),
    )


def _is_plain(word: str) -> bool:
    """A mask needs no quotes."""
    return shlex.quote(bare := word.replace(MASK, "x")) == bare


def _state(run: ListedRun) -> str:
    if run.state == "ended":
        return (
            "succeeded"
            if run.exit_code == 0
            else "stopped"
            if run.cause.startswith("stopped by")
            else "failed"
        )
    return "died" if run.state == "dead" else "running" if run.attempts else "waiting"
