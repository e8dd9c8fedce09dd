"""Finds the other launchers' flags among the words and variables, and has their dialects translate them."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Sequence

import click
from click.core import ParameterSource

from dlaunch.launcher.cli import dialects, options
from dlaunch.launcher.cli.dialects import accelerate, deepspeed, mpiexec, paddle, torchrun
from dlaunch.launcher.cli.dialects.translation import (
    Dialect,
    Flag,
    ForeignArg,
    ForeignArgs,
    Translation,
    by_name,
)
from dlaunch.launcher.config.rank_env import is_inside_a_job
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError

# An abbreviation belongs to the first that has a flag for it, and a line to the last whose flags it has.
DIALECTS = (torchrun.DIALECT, paddle.DIALECT, deepspeed.DIALECT, accelerate.DIALECT, mpiexec.DIALECT)

_BY_SPELLING = {word: flag for each in reversed(DIALECTS) for flag in each.flags for word in flag.spellings}
_CLOSE = 0.8  # how alike a mistyped flag and the one that we suggest must be

TypedFlags = Sequence[tuple[Flag, ForeignArg]]


def scan(parameters: Sequence[click.Parameter], arguments: Sequence[str]) -> TypedFlags:
    """In the order typed, up to the script, or to a word that is left for click to complain of."""
    own, words = dialects.own_options(parameters), iter(arguments)
    typed: list[tuple[Flag, ForeignArg]] = []
    for word in words:
        if dialects.ends_options(word):
            break
        name, equals, value = word.partition("=")
        if name in own:
            if own[name] and not equals:
                value = next(words, "")
            if name == "--nproc" and value in dialects.NPROC_KINDS:
                del own[name]  # from here on it is an abbreviation
                typed.append((_BY_SPELLING["--nproc-per-node"], ForeignArg(name, value)))
            continue
        if word[:2] in _BY_SPELLING and word[2:3].isdecimal():  # -n4, -r3
            name, equals, value = word[:2], "=", word[2:]
        if flag := _identify(name, own):
            typed.append((flag, flag.read(name, value if equals else None, words)))
        elif not dialects.joins_own_options(word, own):
            break
    return typed


def _identify(name: str, own: Collection[str]) -> Flag | None:
    if flag := _BY_SPELLING.get(name):
        return flag
    meanings = _expansions(name, own)
    if len(meanings) > 1:
        choices = ", ".join(flag.spellings[0] for flag in meanings)
        raise click.UsageError(f"{name} could be any of {choices}; spell it out")
    if meanings:
        return meanings[0]
    close = difflib.get_close_matches(name, [*own, *_BY_SPELLING], 1, _CLOSE)
    if close and close[0] not in own and not difflib.get_close_matches(name, own, 1, _CLOSE):
        raise click.UsageError(f"No such option: {name}. Did you mean {close[0]}?")
    return None


def _expansions(word: str, own: Collection[str]) -> list[Flag]:
    """What an abbreviation may stand for, as argparse allows.

    The start of an option that only we have is a slip of the finger, and no abbreviation.
    """
    if not word.startswith("--") or any(name.startswith(word) and name not in _BY_SPELLING for name in own):
        return []
    for dialect in DIALECTS:
        if found := [flag for flag in dialect.flags if any(each.startswith(word) for each in flag.spellings)]:
            return found
    return []


def passing_over(parameters: Sequence[click.Parameter], typed: TypedFlags) -> list[click.Parameter]:
    """click learns only to pass over the flags that were typed, so they stay out of --help."""
    spelled = {given.source: flag for flag, given in typed}
    extended = [option for option in parameters if not spelled.keys() & option.opts]
    for number, (word, flag) in enumerate(spelled.items()):
        names = [word, f"foreign_{number}"]
        is_flag = None if flag.takes_value else True  # False would make the value optional
        extended.append(click.Option(names, is_flag=is_flag, hidden=True, expose_value=False))
    return extended


def joining_pairs(arguments: Sequence[str], typed: TypedFlags) -> list[str]:
    """With each NAME VALUE as one word, since click gives a flag the same number of words every time."""
    words = list(arguments)
    for given in (given for flag, given in typed if flag.takes_pair):
        apart = [given.source, *given.value.split("=", 1)]
        for start in range(len(words)):
            if words[start : start + 3] == apart:
                words[start + 1 : start + 3] = [given.value]
                break
    return words


def translate(
    request: LaunchRequest, typed: TypedFlags, context: click.Context
) -> tuple[LaunchRequest, list[str]]:
    """The request with the flags worked in, and notes for the user. `context` has parsed our own options."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    translation = Translation(
        {option.name or "": option.type for option in options.run_options()},
        {name for name, source in sources.items() if source == ParameterSource.COMMANDLINE},
        {name for name, source in sources.items() if source == ParameterSource.ENVIRONMENT},
        context.params["dry_run"],
    )
    try:
        for dialect, flags in _by_dialect(typed):
            request = dialect.translate(request, flags, translation)
    except RequestError as error:
        raise click.UsageError(str(error)) from None
    if request.error_files and typed and all(flag.name in deepspeed.DIALECT.shares for flag, _ in typed):
        deepspeed.note_mistaken_line(request, translation)
    return request, translation.notes


def _by_dialect(typed: TypedFlags) -> list[tuple[Dialect, ForeignArgs]]:
    """The one launcher that the line was written for, and then any whose flags mix with it."""
    typed = _settling_shared_spellings(typed)
    found = {each: _flags_of(each, typed) for each in DIALECTS}
    mixed_in: list[tuple[Dialect, ForeignArgs]] = [
        (each, found[each]) for each in DIALECTS if found[each] and each.mixes
    ]
    *others, main = [each for each in DIALECTS if found[each] and not each.mixes] or DIALECTS[:1]
    flags = {} if mixed_in or is_inside_a_job() else _variables(main)
    for other in others:
        if stray := [given.source for name, given in found[other].items() if name not in main.shares]:
            raise click.UsageError(
                f"{stray[0]} is a flag of {other.launcher} and {next(iter(found[main].values())).source} "
                f"one of {main.launcher}; keep to one of the two, or use dlaunch's own options"
            )
        flags |= found[other]
    return [(main, flags | found[main]), *mixed_in]


def _settling_shared_spellings(typed: TypedFlags) -> TypedFlags:
    """One that several launchers have, such as -H, is that launcher's which the rest of the line names."""
    meanings = [_meanings(flag, given) for flag, given in typed]
    named = {dialect for each in meanings if len(each) == 1 for dialect in each}
    if not named - {torchrun.DIALECT} and any(
        given.source == "-H" and os.path.isfile(given.value) for _, given in typed
    ):
        named.add(deepspeed.DIALECT)
    order = [*(each for each in reversed(DIALECTS) if each in named and not each.mixes), mpiexec.DIALECT]
    return [
        (next((each[dialect] for dialect in order if dialect in each), flag), given)
        for each, (flag, given) in zip(meanings, typed, strict=True)
    ]


def _meanings(read_as: Flag, given: ForeignArg) -> dict[Dialect, Flag]:
    flags = ((dialect, flag) for dialect in DIALECTS for flag in dialect.flags)
    return {dialect: flag for dialect, flag in flags if flag is read_as or given.source in flag.spellings}


def _flags_of(dialect: Dialect, typed: TypedFlags) -> dict[str, ForeignArg]:
    return by_name((flag, given) for flag, given in typed if flag in dialect.flags)


def _variables(dialect: Dialect) -> dict[str, ForeignArg]:
    found = {}
    for flag in dialect.flags if dialect.variable_prefix else ():
        name = dialect.variable_prefix + flag.name.upper()
        if value := os.environ.get(name, "").strip():
            given = ForeignArg(name, value, typed=False)
            if flag.takes_value or given.number():
                found[flag.name] = given
    return found
