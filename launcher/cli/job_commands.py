"""What `status`, `stacks` and `stop` share: their options, and how they fail."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable, Mapping
from typing import Any

import click
from click.core import ParameterSource

from dlaunch.launcher.cli import options, redact
from dlaunch.launcher.control import display, snapshot
from dlaunch.launcher.control.errors import EXIT_NO_JOB, ControlError
from dlaunch.launcher.control.lookup import Undecided
from dlaunch.launcher.errors import EXIT_LAUNCHER, EXIT_USAGE, UsageError
from dlaunch.store.errors import DlaunchError

_FINDING = """Without JOB_ID this is your one running job. Under Slurm, JOB_ID may be Slurm's.
For a job that has no record in your home folder, add --store."""


def build(
    name: str, act: Callable[[Mapping[str, Any]], int], about: str, *more: click.Option
) -> click.Command:
    def callback(**values: Any) -> int:
        if isinstance(sys.stdout, io.TextIOWrapper):  # ranks may print what this locale cannot
            sys.stdout.reconfigure(errors="replace")
        try:
            _check(values)
            return act(values)
        except Undecided as undecided:
            return _offer(undecided, name)
        except DlaunchError as error:
            say(str(error))
            if isinstance(error, ControlError):
                return error.exit_code
            return EXIT_USAGE if isinstance(error, UsageError) else EXIT_LAUNCHER

    parameters = [click.Argument(["job_id"], required=False), *more, *options.store_options()]
    return click.Command(name, None, callback, parameters, f"{about}\n\n{_FINDING}")


def say(text: str) -> None:
    click.echo(f"dlaunch: {display.harmless(redact.masked(text))}", err=True)


def _check(values: Mapping[str, Any]) -> None:
    if "://" in (values["job_id"] or ""):
        raise UsageError(
            f"expected a job's id, not the URL {values['job_id']}; is --store missing before it?"
        )
    store = values["store"] or ""
    for name in ("token_file", "no_auth"):
        typed = click.get_current_context().get_parameter_source(name) == ParameterSource.COMMANDLINE
        if typed and (not store or store.lower().startswith(("redis://", "rediss://"))):
            raise UsageError(f"--{name.replace('_', '-')} goes with --store tcp://HOST:PORT")


def _offer(undecided: Undecided, name: str) -> int:
    if not undecided.running:
        say(str(undecided))
        return EXIT_NO_JOB
    same_id = len({run.job_id for run in undecided.runs}) < len(undecided.runs)
    say(f"{undecided}; name one: dlaunch {name} JOB_ID{' --store URL' if same_id else ''}")
    jobs = [snapshot.of_record(run, undecided.now) for run in undecided.runs]
    display.console(stderr=True).print(display.listing(jobs))
    return EXIT_USAGE
