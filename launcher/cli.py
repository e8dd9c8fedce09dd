"""The `dlaunch` command: picks the subcommand, and imports its code only then."""

from __future__ import annotations

import importlib
import io
import sys
from typing import Any, NoReturn

import click

from dlaunch.launcher import dialects, options, secrecy

# Each name's module, which offers `command() -> click.Command`, and its line in `dlaunch --help`.
_SUBCOMMANDS = {
    "health-check": ("dlaunch.launcher.health.command", "Name the bad node, link or setting, with the fix."),
    "status": ("dlaunch.launcher.control.status", "Show a job's ranks, or how it ended."),
    "stacks": ("dlaunch.launcher.control.stacks", "Print where a running job's ranks are now."),
    "stop": ("dlaunch.launcher.control.stop", "End a running job gracefully."),
    "store": ("dlaunch.launcher.serve", "`dlaunch store serve` runs the TCP store by itself."),
}

_ABOUT = """Start the ranks of a distributed job on this node, and see them to their end.

\b
  dlaunch --nproc 8 train.py --lr 0.1
  dlaunch --nproc 8 --nnodes 4 --store tcp://node0:29400 train.py

Options stop at the script. Each has a variable too: --log-dir is DLAUNCH_LOG_DIR.
"""


def _run(**values: Any) -> NoReturn:
    if (script := values["command"][:1]) and secrecy.masked(script[0]) != script[0]:
        raise click.UsageError(f"expected a script, not the URL {script[0]}; is --store missing before it?")
    from dlaunch.launcher.run import run

    sys.exit(run(values))


def _run_command() -> click.Command:
    summaries = {"run": "Start a job. This is the default, so the word may be left out."}
    summaries |= {name: summary for name, (_, summary) in _SUBCOMMANDS.items()}
    width = max(map(len, summaries))
    listing = "".join(f"\n  {name:{width}}  {summary}" for name, summary in summaries.items())
    return click.Command(
        "dlaunch",
        {"allow_interspersed_args": False},
        _run,
        options.run_options(),
        f"{_ABOUT}\n\b\nCommands:{listing}",
        no_args_is_help=True,
    )


def _choose(arguments: list[str]) -> tuple[click.Command, str, list[str]]:
    """The command, its name and its arguments. A script called `store` is given as `./store`."""
    first = arguments[0] if arguments else ""
    if first in _SUBCOMMANDS:
        return importlib.import_module(_SUBCOMMANDS[first][0]).command(), f"dlaunch {first}", arguments[1:]
    arguments = arguments[1:] if first == "run" else arguments
    return dialects.accepting(_run_command(), arguments), "dlaunch", arguments


def main() -> None:
    if sys.platform == "win32":
        sys.exit("dlaunch: Windows is not supported; run it under WSL")
    command, name, arguments = _choose(sys.argv[1:])
    secrecy.leave_command_line(command, arguments)
    settings: dict[str, Any] = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
    try:
        sys.exit(command.main(arguments, name, standalone_mode=False, **settings))
    except click.ClickException as error:  # click quotes what it could not use, which may be a stray URL
        error.show(text := io.StringIO())
        click.echo(secrecy.masked(text.getvalue()), nl=False, err=True)
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(128 + 2)  # as a shell reports Ctrl-C
