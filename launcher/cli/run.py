"""`dlaunch run`: run the job that was asked for, or describe it, and report how it ended."""

from __future__ import annotations

import os
import signal
import sys
from dataclasses import replace

import click

from dlaunch.launcher import launch, schedulers
from dlaunch.launcher.child.channel import JOB_SIGNALS
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.store.errors import DlaunchError


def run(request: LaunchRequest, report: str | None) -> int:
    # Held until the agent can act on them: an early Ctrl-C stops the job like a late one.
    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    launch.fill_standard_descriptors()
    from dlaunch.launcher.config import configure
    from dlaunch.launcher.failure import verdict

    job_id, writable_report = request.job_id, None
    try:
        if report and os.path.isdir(report):
            raise RequestError(f"--report names a file, but {report} is a folder")
        if report and not os.path.exists(report):
            configure.writable_folder(os.path.dirname(report) or os.curdir, "--report")
        writable_report = report
        resolved = schedulers.resolve(request)
        if isinstance(resolved, schedulers.SrunStep):
            resolved.execute()
        if resolved.lists_hosts:
            from dlaunch.launcher.remote import ssh

            job_id = job_id or os.urandom(3).hex()
            outcome = ssh.start(replace(resolved, job_id=job_id))
        else:
            config = configure.configure(resolved)
            job_id = config.job_id
            outcome = launch.run_node(config)
    except (DlaunchError, OSError) as error:
        outcome = launch.failed_start(error)
        _complain(str(error))
    if writable_report:
        try:
            verdict.write_report(writable_report, job_id, outcome)
        except OSError as error:
            _complain(f"cannot write the report {report}: {error.strerror}")
    return outcome.exit_code


def show_plan(request: LaunchRequest) -> int:
    from dlaunch.launcher.cli import dry_run

    try:
        plan = dry_run.describe(request)
    except (DlaunchError, OSError) as error:
        _complain(str(error))
        return launch.failed_start(error).exit_code
    click.echo(os.fsencode(plan))  # as bytes, since arguments need not be text
    return 0


def _complain(text: str) -> None:
    print(f"dlaunch: {text}", file=sys.stderr)
