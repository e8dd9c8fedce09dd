"""`dlaunch stacks`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import click

from dlaunch.launcher import wording
from dlaunch.launcher.control import commands, display, snapshot
from dlaunch.launcher.control.errors import NoSuchJob, OutOfReach
from dlaunch.launcher.control.finding import find
from dlaunch.launcher.diagnosis.stalls import grouped_stacks


def command() -> click.Command:
    return commands.build("stacks", _stacks, "Print every rank's Python stack, the equal ones once.")


def _stacks(values: Mapping[str, Any]) -> int:
    job = snapshot.take(find(values), "stacks")
    if job.is_over:
        raise NoSuchJob(f"job {job.job_id} {display.headline(job)}; see: dlaunch status {job.job_id}")
    if not job.is_live:
        raise OutOfReach(f"cannot ask job {job.job_id}: {job.problem or 'it has no store yet'}")
    lines = grouped_stacks(job.ranks)
    if not lines:
        activities = wording.some(sorted({node.activity for node in job.nodes}), limit=2)
        lines = [f"job {job.job_id} has no ranks now: {activities}"]
    click.echo(display.harmless("\n".join([*lines, *display.silence(job)])))
    return 0
