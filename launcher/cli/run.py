"""`dlaunch run`: run the job that was asked for, or describe it, and report how it ended."""

from __future__ import annotations

import os
import signal
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from dlaunch.launcher import formatting, launch, schedulers
from dlaunch.launcher.agent.processes.guardian_process import GuardianProcess
from dlaunch.launcher.child.channel import JOB_SIGNALS
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.store.errors import DlaunchError

if TYPE_CHECKING:
    from dlaunch.launcher.config.job import JobConfig


def run(request: LaunchRequest, report_path: str | None) -> int:
    # Held until the agent can act on them: an early Ctrl-C stops the job like a late one.
    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    launch.fill_standard_descriptors()
    job_id, writable_report = request.job_id, None
    try:
        if report_path and os.path.isdir(report_path):
            raise RequestError(f"--report names a file, but {report_path} is a folder")
        if report_path and not os.path.exists(report_path):
            from dlaunch.launcher.config.configure import writable_folder

            writable_folder(os.path.dirname(report_path) or os.curdir, "--report")
        if report_path:
            remove_earlier_report(report_path)
        writable_report = report_path and os.path.join(os.getcwd() if request.folder else "", report_path)
        request = _with_roles(request)
        if request.detach:
            from dlaunch.launcher.cli.detach import detach

            if (status := detach(report_path)) is not None:
                return status
        resolved = schedulers.resolve(replace(request, command_line=("dlaunch", *sys.argv[1:])))
        if isinstance(resolved, schedulers.SrunStep):
            resolved.execute()
        resolved = launch.enter_folder(resolved)
        if resolved.lists_hosts:
            from dlaunch.launcher.remote import ssh

            job_id = job_id or os.urandom(3).hex()
            outcome = ssh.start(replace(resolved, job_id=job_id))
        else:
            guardian = GuardianProcess()
            config = _configure(resolved, guardian)
            job_id = config.job_id
            outcome = launch.run_node(config, guardian=guardian)
    except (DlaunchError, OSError) as error:
        outcome = launch.failed_start(error)
        _complain(str(error))
    if writable_report:
        from dlaunch.launcher.failure import report

        try:
            report.write(writable_report, job_id, outcome)
        except OSError as error:
            _complain(f"cannot write the report {report_path}: {error.strerror}")
    return outcome.exit_code


def _configure(request: LaunchRequest, guardian: GuardianProcess) -> JobConfig:
    from dlaunch.launcher.config.configure import configure

    try:
        return configure(request)
    except BaseException:
        guardian.dismiss()
        raise


def _with_roles(request: LaunchRequest) -> LaunchRequest:
    if request.roles_file is None:
        return request
    from dlaunch.launcher.cli import roles

    return roles.with_roles(request)


def remove_earlier_report(path: str) -> None:
    from dlaunch.launcher.failure import report

    try:
        report.remove_earlier(path)
    except OSError as error:
        _complain(f"warning: cannot remove {path}, the report of an earlier run: {error.strerror}")


def show_plan(request: LaunchRequest) -> int:
    from dlaunch.launcher.cli import dry_run

    try:
        plan = dry_run.describe(_with_roles(request))
    except (DlaunchError, OSError) as error:
        _complain(str(error))
        return launch.failed_start(error).exit_code
    click.echo(os.fsencode(plan))  # as bytes, since arguments need not be text
    return 0


def _complain(text: str) -> None:
    print(*formatting.own_lines(text), sep="\n", file=sys.stderr)
