"""`dlaunch run`: check the request, start the helpers, run the agent, report."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from dlaunch.launcher.cli.options import lists_hosts
from dlaunch.launcher.errors import EXIT_LAUNCHER, EXIT_USAGE, UsageError
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.store.errors import DlaunchError

if TYPE_CHECKING:
    from dlaunch.launcher.config.job import JobConfig

HELD_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def run(values: Mapping[str, Any]) -> int:
    if values["dry_run"]:
        return _dry_run(values)
    # Held until the agent can act on them: an early Ctrl-C stops the job like a late one.
    signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
    fill_standard_descriptors()
    from dlaunch.launcher.config import configure
    from dlaunch.launcher.failure import verdict

    job_id, report = values["job_id"], None
    try:
        if path := values["report"]:
            if os.path.isdir(path):
                raise UsageError(f"--report names a file, but {path} is a folder")
            if not os.path.exists(path):
                configure.writable_folder(os.path.dirname(path) or os.curdir, "--report")
            report = path
        if lists_hosts(values):
            from dlaunch.launcher.remote import ssh

            job_id = job_id or os.urandom(3).hex()
            outcome = ssh.start({**values, "job_id": job_id})
        else:
            config = configure.configure(adapt_to_scheduler(dict(values)))
            job_id = config.job_id
            outcome = run_node(config)
    except (DlaunchError, OSError) as error:
        outcome = failed_start(error)
        _complain(str(error))
    if report:
        try:
            verdict.write_report(report, job_id, outcome)
        except OSError as error:
            _complain(f"cannot write the report {report}: {error.strerror}")
    return outcome.exit_code


def _dry_run(values: Mapping[str, Any]) -> int:
    from dlaunch.launcher.cli import dry_run

    try:
        plan = dry_run.describe(values)
    except (DlaunchError, OSError) as error:
        _complain(str(error))
        return failed_start(error).exit_code
    click.echo(os.fsencode(plan))  # as bytes, since arguments need not be text
    return 0


def run_node(config: JobConfig) -> Outcome:
    from dlaunch.launcher.agent.helpers import HelperProcesses

    # The fork server imports the script's modules while we import the rest of the agent.
    with HelperProcesses(config) as helpers:
        from dlaunch.launcher.agent.agent import run_agent

        return run_agent(config, helpers)


def failed_start(error: DlaunchError | OSError) -> Outcome:
    code = EXIT_LAUNCHER if isinstance(error, OSError) else EXIT_USAGE
    return Outcome(Failure("startup", str(error), code, os.uname().nodename))


def adapt_to_scheduler(values: dict[str, Any]) -> dict[str, Any]:
    if "SLURM_JOB_ID" in os.environ:
        from dlaunch.launcher.schedulers import slurm

        values = slurm.adapt(values)
    if "JOB_COMPLETION_INDEX" in os.environ:
        from dlaunch.launcher.schedulers import kubernetes

        values = kubernetes.adapt(values)
    return values


def _complain(text: str) -> None:
    print(f"dlaunch: {text}", file=sys.stderr)


def fill_standard_descriptors() -> None:
    """With one of them closed, a socket would take its number and receive the ranks' output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
