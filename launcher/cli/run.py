"""`dlaunch run`: run the job that was asked for, or describe it, and report how it ended."""

from __future__ import annotations

import os
import signal
import sys
from dataclasses import replace

import click

from dlaunch.launcher import formatting, launch, schedulers
from dlaunch.launcher.child.channel import JOB_SIGNALS
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.store.errors import DlaunchError


def run(request: LaunchRequest, report_path: str | None) -> int:
    # Held until the agent can act on them: an early Ctrl-C stops the job like a late one.
    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    launch.fill_standard_descriptors()
    from dlaunch.launcher.config import configure
    from dlaunch.launcher.failure import report

    job_id, writable_report = request.job_id, None
    try:
        if report_path and os.path.isdir(report_path):
            raise RequestError(f"--report names a file, but {report_path} is a folder")
        if report_path and not os.path.exists(report_path):
            configure.writable_folder(os.path.dirname(report_path) or os.curdir, "--report")
        if report_path:
            remove_earlier_report(report_path)
        writable_report = report_path and os.path.join(os.getcwd() if request.folder else "", report_path)
        resolved = schedulers.resolve(request)
        if isinstance(resolved, schedulers.SrunStep):
            resolved.execute()
        resolved = launch.enter_folder(resolved)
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
            report.write(writable_report, job_id, outcome)
        except OSError as error:
            _complain(f"cannot write the report {report_path}: {error.strerror}")
    return outcome.exit_code


def remove_earlier_report(path: str) -> None:
    from dlaunch.launcher.failure import report

    try:
        report.remove_earlier(path)
    except OSError as error:
        _complain(f"warning: cannot remove {path}, the report of an earlier run: {error.strerror}")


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
    print(*formatting.own_lines(text), sep="\n", file=sys.stderr)
