"""Keeps a password in a store's URL out of process lists and error messages."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

import click

from dlaunch.launcher.config.redaction import masked as masked

_OPTION, _VARIABLE = "--store", "DLAUNCH_STORE"


def leave_command_line(command: click.Command, arguments: Sequence[str], as_parsed: Sequence[str]) -> None:
    """If `--store` holds a password, start again with the URL in the environment, which is private.

    `arguments` are those of `command`, and the end of `sys.argv`; `as_parsed` is how click reads them.
    The process keeps its id.
    """
    others, urls = _without_store(command, as_parsed)
    if not any("@" in url or "password=" in url for url in urls):
        return
    ours = sys.argv[1:]
    started_by = sys.orig_argv[1 : len(sys.orig_argv) - len(ours)]
    if [*started_by, *ours] != sys.orig_argv[1:]:  # another program has set sys.argv and called us
        started_by = ["-m", "dlaunch"]
    words = [sys.executable, *started_by, *ours[: len(ours) - len(arguments)], *others]
    os.execve(sys.executable, words, {**os.environ, _VARIABLE: urls[-1]})


def _without_store(command: click.Command, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The other words, and the values of `--store`. Read as click will: a script's options are its own."""
    options = [option for option in command.params if isinstance(option, click.Option)]
    with_value = {name for option in options if not (option.is_flag or option.count) for name in option.opts}
    ends_at_argument = not command.context_settings.get("allow_interspersed_args", True)
    others: list[str] = []
    urls: list[str] = []
    words = iter(arguments)
    for word in words:
        if isinstance(command, click.Group) and word in command.commands:
            rest, urls = _without_store(command.commands[word], list(words))
            return [*others, word, *rest], urls
        if word == "--" or (ends_at_argument and (word == "-" or not word.startswith("-"))):
            return [*others, word, *words], urls
        name, equals, value = word.partition("=")
        taken = [word]
        if word in with_value and (following := next(words, None)) is not None:
            taken.append(value := following)
        if name == _OPTION and name in with_value and (equals or len(taken) == 2):
            urls.append(value)
        else:
            others += taken
    return others, urls
