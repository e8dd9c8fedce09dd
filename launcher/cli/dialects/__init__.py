"""The command lines of other launchers, translated into a launch request.

`reading` finds their flags among the words, and one module for each launcher says what they mean. A command
line of our own imports none of that: this module is enough to recognise one.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import click

# torchrun's parser takes --nproc as short for --nproc-per-node, which has these values beyond ours.
NPROC_KINDS = ("cpu", "gpu", "xpu")


def are_used(parameters: Sequence[click.Parameter], arguments: Sequence[str]) -> bool:
    """Whether the words or the environment may hold anything but our own `parameters`."""
    own, words = own_options(parameters), iter(arguments)
    for word in words:
        if ends_options(word):
            break
        name, equals, value = word.partition("=")
        if own.get(name) and not equals:
            value = next(words, "")
        if not (name in own or joins_own_options(word, own)) or (name == "--nproc" and value in NPROC_KINDS):
            return True
    return any(name.startswith("PET_") for name in os.environ)


def own_options(parameters: Sequence[click.Parameter]) -> dict[str, bool]:
    """Whether each takes a value."""
    options = [option for option in parameters if isinstance(option, click.Option)]
    known = {name: not (option.is_flag or option.count) for option in options for name in option.opts}
    return {"-h": False, "--help": False, **known}


def ends_options(word: str) -> bool:
    return word in ("-", "--") or not word.startswith("-")


def joins_own_options(word: str, own: Mapping[str, bool]) -> bool:
    """As -vm does."""
    return all(f"-{letter}" in own for letter in word[1:])
