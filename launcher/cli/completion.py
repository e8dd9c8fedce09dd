"""Shell completion. click speaks to the shells; this adds what it cannot tell from our commands."""

from __future__ import annotations

import os
from collections.abc import Callable

import click
from click.shell_completion import CompletionItem, ShellComplete, get_completion_class

from dlaunch.launcher.cli import options
from dlaunch.launcher.config import SUBCOMMANDS

Chooser = Callable[[list[str]], tuple[click.Command, str, list[str]]]


def answer(variable: str, choose: Chooser) -> str:
    """`variable` holds SHELL_source, for the shell's script, or SHELL_complete, which that script sends."""
    shell, _, wish = os.environ[variable].partition("_")
    kind = get_completion_class(shell)
    if kind is None or wish not in ("source", "complete"):
        raise click.ClickException(f"set {variable} to bash_source, zsh_source or fish_source")
    completer = kind(click.Command("dlaunch"), {"help_option_names": options.HELP}, "dlaunch", variable)
    if wish == "source":
        return completer.source()
    words, begun = completer.get_completion_args()
    completer.cli, name, arguments = choose(words)
    _type_by_metavar(completer.cli)
    if name == "dlaunch" and _script_is_named(completer, arguments):
        items = [CompletionItem(begun, type="file")]  # our options have ended
    else:
        items = (not words and _first_words(begun)) or completer.get_completions(arguments, begun)
    return "\n".join(map(completer.format_completion, items))


def _script_is_named(completer: ShellComplete, arguments: list[str]) -> bool:
    context = completer.cli.make_context("dlaunch", list(arguments), resilient_parsing=True)
    return bool(context.params.get("command"))


def _first_words(begun: str) -> list[CompletionItem]:
    """Asked for files, bash drops all other offers. So beside subcommands, files are listed here."""
    items = [CompletionItem(name, help=text) for name, text in SUBCOMMANDS.items() if name.startswith(begun)]
    names = sorted(os.listdir()) if items and os.access(os.curdir, os.R_OK) else []
    return items + [CompletionItem(name) for name in names if name.startswith(begun) and name[0] != "."]


def _type_by_metavar(command: click.Command) -> None:
    """Our options check their own values, so only the help says which take a file or a few words."""
    for parameter in command.params:
        metavar = parameter.metavar or ""
        if metavar == "DIR":
            parameter.type = click.Path(file_okay=False)
        elif metavar in ("FILE", "PATH") or parameter.name == "command":
            parameter.type = click.Path()
        elif choices := [word for word in metavar.split("|") if word.islower()]:
            parameter.type = click.Choice(choices)
    for subcommand in command.commands.values() if isinstance(command, click.Group) else ():
        _type_by_metavar(subcommand)
