"""`dlaunch run`: check the request, start the helpers, run the agent, report."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Mapping
from typing import Any

from dlaunch.launcher.errors import EXIT_LAUNCHER, EXIT_USAGE, UsageError
from dlaunch.store.errors import DlaunchError

HELD_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def run(values: Mapping[str, Any]) -> int:
    # Held until the agent can act on them: an early Ctrl-C stops the job like a late one.
    signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
    _fill_standard_descriptors()
    from dlaunch.launcher import configure, verdict
    from dlaunch.launcher.node.helpers import Helpers
    from dlaunch.launcher.outcome import Failure, Outcome

    job_id, report = values["job_id"], None
    try:
        if path := values["report"]:
            if os.path.isdir(path):
                raise UsageError(f"--report names a file, but {path} is a folder")
            if not os.path.exists(path):
                configure.writable_folder(os.path.dirname(path) or os.curdir, "--report")
            report = path
        if not values.get("hosts") and not values.get("hostfile"):
            values = _adapt_to_scheduler(dict(values))
        config = configure.configure(values)
        job_id = config.job_id
        # The fork server imports the script's modules while we import the rest of the agent.
        with Helpers(config) as helpers:
            from dlaunch.launcher.node.agent import run_agent

            outcome = run_agent(config, helpers)
    except (DlaunchError, OSError) as error:
        code = EXIT_LAUNCHER if isinstance(error, OSError) else EXIT_USAGE
        outcome = Outcome(Failure("startup", str(error), code, os.uname().nodename))
        _complain(str(error))
    if report:
        try:
            verdict.write_report(report, job_id, outcome)
        except OSError as error:
            _complain(f"cannot write the report {report}: {error.strerror}")
    return outcome.exit_code


def _adapt_to_scheduler(values: dict[str, Any]) -> dict[str, Any]:
    if "SLURM_JOB_ID" in os.environ:
        from dlaunch.launcher.starters import slurm

        values = slurm.adapt(values)
    if "JOB_COMPLETION_INDEX" in os.environ:
        from dlaunch.launcher.starters import kubernetes

        values = kubernetes.adapt(values)
    return values


def _complain(text: str) -> None:
    print(f"dlaunch: {text}", file=sys.stderr)


def _fill_standard_descriptors() -> None:
    """With one of them closed, a socket would take its number and receive the ranks' output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
