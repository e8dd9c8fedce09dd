"""Finds the other launchers' flags among the words and variables, and has them translated."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import click
from click.core import ParameterSource

from dlaunch.launcher.cli.dialects import (
    NPROC_KINDS,
    ends_options,
    flags,
    mpiexec,
    own_options,
    paddle,
    torchrun,
)
from dlaunch.launcher.cli.dialects.flags import MPIEXEC, PADDLE, TORCHRUN, Flag
from dlaunch.launcher.cli.dialects.translation import ForeignArg, Translation

_CLOSE = 0.8  # how alike a mistyped flag and the one that we suggest must be
# Paddle's launcher spells these as torchrun does.
_SHARED = ("nnodes", "nproc_per_node", "log_dir")


def extend(command: click.Command, arguments: Sequence[str]) -> click.Command:
    """click learns only to pass over the flags that were typed, so they stay out of --help."""
    try:
        typed = _scan(command, arguments)
    except click.UsageError as error:
        return _refusing(error.message)
    own = {option.name or "": option for option in command.params}
    spelled = {given.source: flag for flag, given in typed}
    command.params = [option for option in command.params if not spelled.keys() & option.opts]
    for number, (word, flag) in enumerate(spelled.items()):
        names = [word, f"foreign_{number}"]
        is_flag = None if flag.takes_value else True  # False would make the value optional
        command.params.append(click.Option(names, is_flag=is_flag, hidden=True, expose_value=False))
    launch = command.callback
    assert launch is not None

    def translated(**values: Any) -> Any:
        source = click.get_current_context().get_parameter_source
        sources = {name: source(name) for name in values}
        job = Translation(
            {"nproc": None, **values},
            {name: option.type for name, option in own.items()},
            {name for name in values if sources[name] == ParameterSource.COMMANDLINE},
            {name for name in values if sources[name] == ParameterSource.ENVIRONMENT},
            os.environ,
        )
        _translate(job, dict(typed))
        for note in job.notes:
            click.echo(f"dlaunch: {note}", err=True)
        return launch(**job.result())

    command.callback = translated
    return command


def _translate(job: Translation, typed: Mapping[Flag, ForeignArg]) -> None:
    def of(launcher: str) -> dict[str, ForeignArg]:
        return {flag.name: given for flag, given in typed.items() if flag.launcher == launcher}

    torch_flags, paddle_flags, mpi_flags = of(TORCHRUN), of(PADDLE), of(MPIEXEC)
    if paddle_flags.keys() == {"host"}:  # mpiexec has one too, with another meaning
        mpiexec.refuse(paddle_flags["host"].source)
    if paddle_flags:
        if stray := [given.source for name, given in torch_flags.items() if name not in _SHARED]:
            raise click.UsageError(
                f"{stray[0]} is a flag of {TORCHRUN} and {next(iter(paddle_flags.values())).source} one of "
                f"{PADDLE}; keep to one of the two, or use dlaunch's own options"
            )
        paddle.translate(job, {**torch_flags, **paddle_flags})
    else:
        variables = {} if mpi_flags or job.is_inside_a_job else _pet_variables(job.env)
        torchrun.translate(job, {**variables, **torch_flags})
    if mpi_flags:
        mpiexec.translate(job, mpi_flags["n"])


def _pet_variables(env: Mapping[str, str]) -> dict[str, ForeignArg]:
    found = {}
    for flag in flags.FLAGS:
        name = f"PET_{flag.name.upper()}"
        if flag.launcher == TORCHRUN and (value := env.get(name, "").strip()):
            given = ForeignArg(name, value, typed=False)
            if flag.takes_value or given.number():
                found[flag.name] = given
    return found


def _scan(command: click.Command, arguments: Sequence[str]) -> list[tuple[Flag, ForeignArg]]:
    """In the order typed, up to the script, or to a word that is left for click to complain of."""
    own, words = own_options(command), iter(arguments)
    typed: list[tuple[Flag, ForeignArg]] = []
    for word in words:
        if ends_options(word):
            break
        name, equals, value = word.partition("=")
        if name in own:
            if own[name] and not equals:
                value = next(words, "")
            if name == "--nproc" and value in NPROC_KINDS:
                del own[name]  # from here on it is an abbreviation
                typed.append((flags.BY_SPELLING["--nproc-per-node"], ForeignArg(name, value)))
            continue
        if word[:2] in flags.BY_SPELLING and word[2:3].isdecimal():  # -n4, -r3
            name, equals, value = word[:2], "=", word[2:]
        if flag := _identify(name, own):
            if flag.takes_value and not equals:
                value = next(words, "")
            typed.append((flag, ForeignArg(name, value.strip())))
        elif not all(f"-{letter}" in own for letter in word[1:]):  # -vm is two of ours
            break
    return typed


def _identify(name: str, own: Mapping[str, bool]) -> Flag | None:
    if flag := flags.BY_SPELLING.get(name):
        return flag
    mpiexec.refuse(name)
    meanings = flags.expansions(name, own)
    if len(meanings) > 1:
        choices = ", ".join(flag.spellings[0] for flag in meanings)
        raise click.UsageError(f"{name} could be any of {choices}; spell it out")
    if meanings:
        return meanings[0]
    close = difflib.get_close_matches(name, [*own, *flags.BY_SPELLING], 1, _CLOSE)
    if close and close[0] not in own and not difflib.get_close_matches(name, own, 1, _CLOSE):
        raise click.UsageError(f"No such option: {name}. Did you mean {close[0]}?")
    return None


def _refusing(message: str) -> click.Command:
    """A command that fails as any bad usage does, whatever else the words hold."""

    def fail(words: object) -> NoReturn:
        raise click.UsageError(message)

    words = click.Argument(["words"], nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARGS]...")
    settings = {"ignore_unknown_options": True, "allow_interspersed_args": False}
    return click.Command("dlaunch", settings, fail, [words], add_help_option=False)
