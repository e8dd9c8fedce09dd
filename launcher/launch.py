"""Runs this node's part of a job: starts the helper processes, then the agent."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dlaunch.launcher.agent.processes.guardian_process import GuardianProcess
from dlaunch.launcher.errors import EXIT_LAUNCHER, EXIT_USAGE, RequestError
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.store.errors import DlaunchError

if TYPE_CHECKING:
    from dlaunch.launcher.agent.runtime import Handover
    from dlaunch.launcher.config.job import JobConfig
    from dlaunch.launcher.config.request import LaunchRequest
    from dlaunch.launcher.output.reporter import Reporter


def run_node(
    config: JobConfig,
    reporter: Reporter | None = None,
    handover: Handover | None = None,
    guardian: GuardianProcess | None = None,
) -> Outcome:
    """The job's events go to `reporter`, or else to the user. The caller holds back the job's signals."""
    from dlaunch.launcher.agent.processes.helpers import HelperProcesses

    # The fork server imports the script's modules while we import the rest of the agent.
    with HelperProcesses(
        config, guardian or GuardianProcess(handover.node_id if handover else "")
    ) as helpers:
        from dlaunch.launcher.agent.runtime import run_agent

        return run_agent(config, helpers, reporter, handover)


def enter_folder(request: LaunchRequest) -> LaunchRequest:
    """Go to where the ranks are to start. The paths in our options still mean what they meant."""
    if not request.folder:
        return request
    paths = {name: getattr(request, name) for name in ("hostfile", "log_dir", "state_dir", "token_file")}
    absolute: dict[str, Any] = {
        name: os.path.abspath(os.path.expanduser(path)) for name, path in paths.items() if path
    }
    folder = os.path.abspath(request.folder)
    try:
        os.chdir(request.folder)
    except OSError as error:
        raise RequestError(f"cannot enter the folder {request.folder}: {error.strerror}") from None
    os.environ["PWD"] = folder
    return replace(request, folder="", **absolute)


def failed_start(error: DlaunchError | OSError) -> Outcome:
    code = EXIT_LAUNCHER if isinstance(error, OSError) else EXIT_USAGE
    return Outcome(Failure("startup", str(error), code, os.uname().nodename))


def fill_standard_descriptors() -> None:
    """With one of them closed, a socket would take its number and receive the ranks' output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
