"""The command lines of torchrun, Paddle's launcher and mpiexec, translated into our own options.

`reading` finds their flags among the words, one module for each launcher says what they mean, and what
our options cannot say travels on as `config.Habits`. A command line of our own imports none of that.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

import click

# torchrun's parser takes --nproc as short for --nproc-per-node, which has these values beyond ours.
NPROC_KINDS = ("cpu", "gpu", "xpu")


def accepting(command: click.Command, arguments: Sequence[str]) -> click.Command:
    """Make the launch command understand whatever other launchers' flags `arguments` hold."""
    if _is_plain(command, arguments) and not any(name.startswith("PET_") for name in os.environ):
        return command
    from dlaunch.launcher.cli.dialects import reading

    return reading.extend(command, arguments)


def own_options(command: click.Command) -> dict[str, bool]:
    """Whether each takes a value."""
    options = [option for option in command.params if isinstance(option, click.Option)]
    known = {name: not (option.is_flag or option.count) for option in options for name in option.opts}
    return {"-h": False, "--help": False, **known}


def ends_options(word: str) -> bool:
    return word in ("-", "--") or not word.startswith("-")


def _is_plain(command: click.Command, arguments: Sequence[str]) -> bool:
    own, words = own_options(command), iter(arguments)
    for word in words:
        if ends_options(word):
            break
        name, equals, value = word.partition("=")
        if own.get(name) and not equals:
            value = next(words, "")
        if name not in own or (name == "--nproc" and value in NPROC_KINDS):
            return False
    return True
