"""The process that runs a call's job. It lasts until the caller lets go of its standard input, or dies."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import os
import select
import shutil
import signal
import threading
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dlaunch.launcher import codec, events, launch, schedulers
from dlaunch.launcher.api.folder import CallFolder, CallOutcome, CallRequest
from dlaunch.launcher.child.channel import JOB_SIGNALS
from dlaunch.launcher.cli import options
from dlaunch.launcher.config import configure
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.config.preload import Preload
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.store.errors import DlaunchError

if TYPE_CHECKING:
    from dlaunch.launcher.output.console import Console

_SCRIPT = Path(__file__).with_name("launched.py")
# The options that a call takes from their variables. The others describe the user's jobs on a cluster.
_SETTINGS = (
    *("device", "bind", "preload", "grace", "stall_warn", "stall_timeout", "step_timeout"),
    *("check_collectives", "no_prefix", "log_dir", "metrics", "verbose", "debug_timeout"),
)
_GRACE = "3s"
_PRELOADED = {"numpy": ["numpy"], "torch": ["torch"], "dlaunch": ["dlaunch", "dlaunch.collectives.world"]}
_ORPHAN_CHECK = 0.5


def main(path: str, caller: str) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, JOB_SIGNALS)
    for signum in (signal.SIGTERM, signal.SIGCHLD):  # the caller may ignore them
        signal.signal(signum, signal.SIG_DFL)
    folder, control = CallFolder(Path(path)), os.dup(0)
    _to_null(0)

    def stop_with_caller() -> None:
        _hear(control, int(caller))
        os.kill(os.getpid(), signal.SIGTERM)

    try:
        if _hear(control, int(caller)):  # the call is ready
            watcher = threading.Thread(target=stop_with_caller, daemon=True)
            watcher.start()
            _run_job(folder)
            _to_null(1, 2)  # the caller's cue to read the results
            watcher.join()
    finally:
        shutil.rmtree(folder.path, ignore_errors=True)
    os._exit(0)  # the caller is waiting, and there is nothing left to flush


def _hear(control: int, caller: int) -> bool:
    """Wait for a byte from the caller. False if it has let go, or died."""
    poller = select.poll()
    poller.register(control, select.POLLIN)
    # A process that the caller forked keeps the socket open beyond the caller's death.
    while os.getppid() == caller:
        if poller.poll(_ORPHAN_CHECK * 1000):
            return bool(os.read(control, 1))
    return False


def _run_job(folder: CallFolder) -> None:
    try:
        config = _configure(folder)
        finished = CallOutcome(
            config.nproc, launch.run_node(config, functools.partial(_report, config.verbose))
        )
    except (DlaunchError, OSError) as error:
        finished = CallOutcome(0, launch.failed_start(error))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    folder.outcome.write_bytes(codec.dumps(finished))


def _report(verbose: int, console: Console) -> events.Subscriber:
    """The caller raises the verdict, and a call's start is worth no line."""
    from dlaunch.launcher.output.reporter import StatusReporter

    reporter = StatusReporter(console)
    unsaid = events.JobEnded if verbose else (events.JobEnded, events.AttemptStarted)
    return lambda event: None if isinstance(event, unsaid) else reporter(event)


def _configure(folder: CallFolder) -> JobConfig:
    request = codec.loads(CallRequest, folder.request.read_bytes())
    os.environ.update({name: value for name, value in request.env.items() if name.startswith("DLAUNCH_")})
    command = click.Command("launch", params=options.run_options())
    for parameter in command.params:
        if parameter.name not in _SETTINGS:
            parameter.envvar = None
    words = [f"--nproc={request.nproc or 'auto'}", f"--job-id={request.job_id}"]
    words += [f"--env={name}={value}" for name, value in request.env.items()]
    words += [str(_SCRIPT), str(folder.request)]
    try:
        values = command.make_context("launch", words, default_map={"grace": _GRACE}).params
    except click.BadParameter as error:
        raise RequestError(f"{error.param and error.param.envvar}={error.message}") from None
    config = configure.configure(schedulers.in_this_step(LaunchRequest.from_options(values)))
    if config.device != "cpu":  # our script tells nothing of what the function imports
        from dlaunch.launcher.config import framework_builds

        notice = framework_builds.notice(request.packages, request.path, config.device_library)
        config = dataclasses.replace(config, device_notice=notice)
    if config.preload.learns and config.nproc > 1:  # it is `auto`, and nothing forbids a fork
        return dataclasses.replace(config, preload=_choose_preload(request))
    # Every function is run by the same script, so what one imports says nothing of the next.
    return dataclasses.replace(config, preload=dataclasses.replace(config.preload, learns=False))


def _choose_preload(request: CallRequest) -> Preload:
    """The fork server imports before the caller's `sys.path` is in place, so it must find the same files."""
    modules = []
    for package, parts in _PRELOADED.items():
        spec = importlib.util.find_spec(package) if package in request.packages else None
        if spec and spec.origin == request.packages[package] and "PYTHONPATH" not in request.env:
            modules += parts
    return Preload(modules, reason="the function uses nothing else that is known to be safe")


def _to_null(*fds: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for fd in fds:
        os.dup2(null, fd)
    os.close(null)
