"""`dlaunch stacks`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import click

from dlaunch.launcher import formatting
from dlaunch.launcher.cli import job_commands
from dlaunch.launcher.control import display, snapshot
from dlaunch.launcher.control.errors import ControlError, NoSuchJob, OutOfReach
from dlaunch.launcher.control.lookup import find
from dlaunch.launcher.failure.stalls import grouped_stacks


def command() -> click.Command:
    return job_commands.build("stacks", _stacks, "Print every rank's Python stack, the equal ones once.")


def _stacks(values: Mapping[str, Any]) -> int:
    job = snapshot.take(find(values), "stacks")
    if job.is_over:
        raise NoSuchJob(f"job {job.job_id} {display.headline(job)}; see: dlaunch status {job.job_id}")
    if not job.is_live:
        raise OutOfReach(f"cannot ask job {job.job_id}: {job.problem or 'it has no store yet'}")
    refusing = [node for node in job.nodes if node.refusal]
    if refusing and len(refusing) == len(job.nodes):
        raise ControlError(f"job {job.job_id} shows no stacks: {refusing[0].refusal}")
    withheld = {rank.rank for node in refusing for rank in node.ranks}
    lines = grouped_stacks([rank for rank in job.ranks if rank.rank not in withheld])
    if not lines:
        activities = formatting.some(sorted({node.activity for node in job.nodes}), limit=2)
        lines = [f"job {job.job_id} has no ranks now: {activities}"]
    if refusing:
        hosts = formatting.some(sorted({node.host for node in refusing}))
        lines.append(f"the job shows no stacks of {hosts}: {refusing[0].refusal}")
    click.echo(display.harmless("\n".join([*lines, *display.silence(job)])))
    return 0
