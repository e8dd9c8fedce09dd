"""The user's command line, mended, for the messages that say what to run instead."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_SUBCOMMANDS = ("run", "health-check")


def corrected(values: Mapping[str, Any], srun: Sequence[str] = (), **changes: int | None) -> str:
    """An indented line of its own. `nproc=4` sets --nproc, and `nproc=None` drops it."""
    options, command = _split(values)
    subcommand = [options.pop(0)] if options and options[0] in _SUBCOMMANDS else []
    unset = []
    for key, value in changes.items():
        name, variable = "--" + key.replace("_", "-"), "DLAUNCH_" + key.upper()
        options = _without(options, name)
        if value is not None:
            options = [name, str(value), *options]
        elif variable in os.environ:
            unset += ["-u", variable]
    env = ["env", *unset] if unset else []
    return "\n    " + shlex.join([*env, *srun, "dlaunch", *subcommand, *options, *command])


def names_nproc(values: Mapping[str, Any]) -> bool:
    """The value of `--nproc auto` is that of no --nproc at all."""
    options, _ = _split(values)
    return bool(os.environ.get("DLAUNCH_NPROC")) or _without(options, "--nproc") != options


def _split(values: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    words, command = sys.argv[1:], list(values["command"])
    if command and words[-len(command) :] == command:
        return words[: -len(command)], command
    return words, []


def _without(options: list[str], name: str) -> list[str]:
    kept, words = [], iter(options)
    for word in words:
        if word == name:
            next(words, None)
        elif not word.startswith(name + "="):
            kept.append(word)
    return kept
