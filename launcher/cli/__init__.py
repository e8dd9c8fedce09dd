"""The `dlaunch` command: picks the subcommand, and imports its code only then."""

from __future__ import annotations

import errno
import functools
import gc
import importlib
import io
import os
import sys
from typing import TYPE_CHECKING, Any, NoReturn

import click

import dlaunch
from dlaunch.launcher.cli import dialects, options, redact
from dlaunch.launcher.config import SUBCOMMANDS
from dlaunch.launcher.errors import EXIT_LAUNCHER

if TYPE_CHECKING:
    from dlaunch.launcher.cli.dialects.reading import TypedFlags

# Each name's module, and the function there that makes its click.Command.
_COMMANDS = {
    "health-check": ("health_check", "command"),
    "status": ("job_commands", "status_command"),
    "list": ("job_commands", "list_command"),
    "logs": ("job_commands", "logs_command"),
    "stacks": ("job_commands", "stacks_command"),
    "debug": ("job_commands", "debug_command"),
    "profile": ("profile", "command"),
    "restart": ("job_commands", "restart_command"),
    "stop": ("job_commands", "stop_command"),
    "store": ("serve", "command"),
}
_ADDED_LATER = ("debug", "list", "logs", "profile", "restart")
_COLLECT_AFTER = 10_000  # new objects. Python's 700 make 150 collections of the agent's imports, to no end
_COMPLETE = "_DLAUNCH_COMPLETE"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_ABOUT = """Start the ranks of a distributed job on this node, and see them to their end.

\b
  dlaunch --nproc 8 train.py --lr 0.1
  dlaunch --nproc 8 --nnodes 4 --store tcp://node0:29400 train.py

Options stop at the script. Each has a variable too: --log-dir is DLAUNCH_LOG_DIR.
"""


def _run(foreign: TypedFlags | None, /, **values: Any) -> int:
    gc.set_threshold(_COLLECT_AFTER)
    from dlaunch.launcher.cli import run
    from dlaunch.launcher.config.request import LaunchRequest

    request = LaunchRequest.from_options(values)
    if foreign is not None:
        from dataclasses import replace

        from dlaunch.launcher import schedulers
        from dlaunch.launcher.cli.dialects import reading

        request = replace(request, was_once_per_node=True)
        request, notes = reading.translate(request, foreign, click.get_current_context())
        for note in () if schedulers.in_our_own_step() else notes:  # whoever started it has said them
            click.echo(f"dlaunch: {note}", err=True)
    if request.roles_file is not None:
        from dlaunch.launcher.cli import roles

        typed = [given.source for _, given in foreign or ()]
        request = roles.settle_options(request, typed, click.get_current_context())
    if (script := request.command[:1]) and redact.masked(script[0]) != script[0]:
        raise click.UsageError(f"expected a script, not the URL {script[0]}; is --store missing before it?")
    status = run.show_plan(request) if values["dry_run"] else run.run(request, values["report"])
    gc.freeze()  # or Python would search everything for garbage, several times, on its way out
    return status


def _show_version(context: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked and not context.resilient_parsing:
        click.echo(f"dlaunch {dlaunch.__version__}")
        context.exit()


class _RunCommand(click.Command):
    foreign: TypedFlags

    def joining_pairs(self, arguments: list[str]) -> list[str]:
        if not self.foreign:
            return arguments
        from dlaunch.launcher.cli.dialects import reading

        return reading.joining_pairs(arguments, self.foreign)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, self.joining_pairs(args))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        heading = "Options"
        for parameter in self.get_params(ctx):
            heading = options.HEADINGS.get(parameter.name or "", heading)
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def run_command(arguments: list[str]) -> click.Command:
    """It also understands whatever flags of other launchers `arguments` hold."""
    width = max(map(len, SUBCOMMANDS))
    listing = "".join(f"\n  {name:{width}}  {summary}" for name, summary in SUBCOMMANDS.items())
    version = click.Option(
        ["--version"],
        is_flag=True,
        is_eager=True,
        expose_value=False,
        callback=_show_version,
        help="Show the version and exit.",
    )
    parameters, foreign = [*options.run_options(), version], None
    if dialects.are_used(parameters, arguments):
        from dlaunch.launcher.cli.dialects import reading

        try:
            foreign = reading.scan(parameters, arguments)
        except click.UsageError as error:
            return _refusing(error.message)
        parameters = reading.passing_over(parameters, foreign)
    command = _RunCommand(
        "dlaunch",
        {"allow_interspersed_args": False},
        functools.partial(_run, foreign),
        parameters,
        f"{_ABOUT}\n\b\nCommands:{listing}",
        no_args_is_help=True,
    )
    command.foreign = foreign or ()
    return command


def _refusing(message: str) -> click.Command:
    """A command that fails as any bad usage does, whatever else the words hold."""

    def fail(words: object) -> NoReturn:
        raise click.UsageError(message)

    words = click.Argument(["words"], nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARGS]...")
    settings = {"ignore_unknown_options": True, "allow_interspersed_args": False}
    return click.Command("dlaunch", settings, fail, [words], add_help_option=False)


def _choose(arguments: list[str]) -> tuple[click.Command, str, list[str]]:
    """The command, its name and its arguments. A script called `store` is given as `./store`."""
    first = arguments[0] if arguments else ""
    if first in _COMMANDS and not (first in _ADDED_LATER and _is_runnable(first)):
        module, function = _COMMANDS[first]
        command = getattr(importlib.import_module(f"{__name__}.{module}"), function)()
        return command, f"dlaunch {first}", arguments[1:]
    arguments = arguments[1:] if first == "run" else arguments
    return run_command(arguments), "dlaunch", arguments


def _is_runnable(name: str) -> bool:
    """A script or program keeps a name that became a subcommand's after the first release."""
    import shutil

    return (
        os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py")) or bool(shutil.which(name))
    )


def _with_suggestion(error: click.NoSuchOption, arguments: list[str]) -> click.UsageError:
    """Names the one closest option. click lists every passable one, and reads `-verbose` as `-v -e ...`."""
    from difflib import get_close_matches

    typed = error.option_name
    if not typed.startswith("--"):
        runs = (word for word in arguments if word[:1] == "-" and word[1:2] != "-" and typed[1:] in word)
        typed = next(runs, typed).partition("=")[0]
    parameters = error.ctx.command.get_params(error.ctx) if error.ctx else []
    names = [name[2:] for parameter in parameters for name in parameter.opts if name.startswith("--")]
    bare = typed.lstrip("-")
    meant = [name for name in names if len(bare) > 2 and name.startswith(bare)]
    offer = " or ".join(f"--{name}" for name in meant or get_close_matches(bare, names, 1))
    return click.UsageError(f"No such option: {typed}" + (offer and f". Did you mean {offer}?"), error.ctx)


def _remove_earlier_report(command: click.Command, arguments: list[str]) -> None:
    """After bad usage, as far as the options can still be read."""
    given = command.make_context(None, arguments, resilient_parsing=True, ignore_unknown_options=True).params
    if given.get("report") and not given.get("dry_run"):
        from dlaunch.launcher.cli import run

        run.remove_earlier_report(given["report"])


def main() -> None:
    if sys.platform == "win32":
        sys.exit("dlaunch: Windows is not supported; run it under WSL")
    command, name, arguments = _choose(sys.argv[1:])
    as_parsed = command.joining_pairs(arguments) if isinstance(command, _RunCommand) else arguments
    redact.leave_command_line(command, arguments, as_parsed)
    settings: dict[str, Any] = {"help_option_names": options.HELP, "max_content_width": 110}
    try:
        if os.environ.get(_COMPLETE):
            from dlaunch.launcher.cli import completion

            click.echo(completion.answer(_COMPLETE, _choose))
            return
        sys.exit(command.main(arguments, name, standalone_mode=False, **settings))
    except click.ClickException as error:  # click quotes what it could not use, which may be a stray URL
        shown = _with_suggestion(error, arguments) if isinstance(error, click.NoSuchOption) else error
        shown.show(text := io.StringIO())
        click.echo(redact.masked(text.getvalue()), nl=False, err=True)
        _remove_earlier_report(command, arguments)
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(128 + 2)  # as a shell reports Ctrl-C
    except OSError as error:
        if error.errno not in _NO_ROOM or error.filename:
            raise
        click.echo(f"dlaunch: cannot write the output: {error.strerror}", err=True)
        os._exit(EXIT_LAUNCHER)  # or Python would try again, and show that failure too
