"""`dlaunch status`."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import click
from rich.live import Live

from dlaunch.launcher.cli import job_commands
from dlaunch.launcher.control import display, snapshot
from dlaunch.launcher.control.document import document
from dlaunch.launcher.control.lookup import Target, Undecided, find
from dlaunch.launcher.control.snapshot import Snapshot

_REFRESH = 1.0
_NODES_PER_SECOND = 100  # a large job is asked less often


def command() -> click.Command:
    return job_commands.build(
        "status",
        _status,
        "Show a job's ranks. If it has ended or cannot be reached, show its record.",
        click.Option(["--watch"], is_flag=True, help="Keep showing it until it ends."),
        click.Option(["--json"], is_flag=True, help="Print JSON; with --watch, one document a line."),
    )


def _status(values: Mapping[str, Any]) -> int:
    try:
        target = find(values)
    except Undecided as undecided:
        jobs = [snapshot.of_record(run, undecided.now) for run in undecided.runs]
        if values["json"]:
            click.echo(json.dumps(document(None, jobs), indent=None if values["watch"] else 2))
        if undecided.running:
            raise
        if not values["json"]:
            click.echo(f"{undecided}{'; the most recent:' if jobs else ''}")
            if jobs:
                display.console().print(display.listing(jobs))
        return 0
    others = [snapshot.of_record(run, target.now) for run in target.others]
    moments = _follow(target) if values["watch"] else [snapshot.take(target)]
    if values["json"]:
        for job in moments:
            click.echo(json.dumps(document(job, others), indent=None if values["watch"] else 2))
    else:
        _show(moments, others, in_place=values["watch"])
    return 0


def _follow(target: Target) -> Iterator[Snapshot]:
    while True:
        yield (job := snapshot.take(target))
        if job.is_over:
            return
        time.sleep(max(_REFRESH, len(job.nodes) / _NODES_PER_SECOND))
        target = target.reread()


def _show(moments: Iterable[Snapshot], others: Sequence[Snapshot], *, in_place: bool) -> None:
    console = display.console()
    if in_place and console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for job in moments:
                live.update(display.status(job, others), refresh=True)
        return
    for number, job in enumerate(moments):
        console.line(1 if number else 0)
        console.print(display.status(job, others))
