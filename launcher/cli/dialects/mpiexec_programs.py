"""Several programs in one world, joined by ':' as mpiexec joins them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import click

from dlaunch.launcher.cli.dialects.translation import Flag, ForeignArg, ForeignArgs, Translation, by_name

_SEPARATOR = ":"
# Our options that say how to run one program.
_MODULE, _NO_PYTHON = ("-m", "--module"), "--no-python"


@dataclass
class Segment:
    """One program's part of the line."""

    flags: ForeignArgs
    command: list[str] = field(default_factory=list)
    module: bool = False
    no_python: bool = False


def split(first: Segment, known: Sequence[Flag], translation: Translation) -> list[Segment]:
    """`first` has the whole command. A ':' begins a program only if its flags have a count."""
    by_spelling = {word: flag for flag in known for word in flag.spellings}
    words, first.command, segments = first.command, [], [first]
    has_stray = False
    while words:
        word, *words = words
        if word == _SEPARATOR and (found := _read_flags(words, by_spelling)):
            segment, words = found
            segments.append(segment)
        else:
            has_stray |= word == _SEPARATOR and bool(words)
            segments[-1].command.append(word)
    if has_stray:
        translation.notes.append(
            "warning: a ':' that no -n follows is passed to the program as an argument. "
            "To begin another program there, as mpiexec would, write: -n 1 FIRST : -n 1 SECOND"
        )
    if len(segments) > 1:
        _check(segments)
    return segments


def _read_flags(words: list[str], known: Mapping[str, Flag]) -> tuple[Segment, list[str]] | None:
    """Those that open `words`, and the words after them. None if they begin no program."""
    segment, typed, rest = Segment({}), [], iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        if word[:2] in known and word[2:3].isdecimal():  # -n4
            name, equals, value = word[:2], "=", word[2:]
        if flag := known.get(name):
            typed.append((flag, flag.read(name, value if equals else None, rest)))
        elif word in (*_MODULE, _NO_PYTHON):
            segment.module |= word in _MODULE
            segment.no_python |= word == _NO_PYTHON
        else:
            rest = rest if word == "--" else itertools.chain([word], rest)
            break
    segment.flags, command = by_name(typed), list(rest)
    own = list(itertools.takewhile(_SEPARATOR.__ne__, command))
    if own and own[0].startswith("-") and ("n" in segment.flags or _has_count(own, known)):
        raise click.UsageError(
            f"{own[0]} is not a flag of one program; put it before the first, if it is for the whole job"
        )
    return (segment, command) if "n" in segment.flags else None


def _has_count(words: Sequence[str], known: Mapping[str, Flag]) -> bool:
    return any(
        word in known and known[word].name == "n" and count.isdecimal()
        for word, count in itertools.pairwise(words)
    )


def _check(segments: Sequence[Segment]) -> None:
    if "n" not in segments[0].flags:
        raise click.UsageError("the first of several programs has no -n; give each its number of ranks")
    for segment in segments:
        if segment.command[:1] in ([], [_SEPARATOR]):
            raise click.UsageError(f"no program follows {segment.flags['n']}; name one before the next ':'")


def of_the_job(segments: Sequence[Segment], known: Sequence[Flag]) -> dict[str, ForeignArg]:
    """The flags that hold for all programs, wherever they stand, with the sum of the counts."""
    flags = {flag.name: flag for flag in known}
    shared = by_name(
        (flags[name], use)
        for index, segment in enumerate(segments)
        for name, given in segment.flags.items()
        for use in given.every_use
        if not _is_own(name, use, index)
    )
    counts = [segment.flags["n"] for segment in segments]
    return shared | {"n": ForeignArg(counts[0].source, str(sum(count.number(1) for count in counts)))}


def of_one(segments: Sequence[Segment], index: int, known: Sequence[Flag]) -> dict[str, ForeignArg]:
    """The flags that hold only for this program."""
    flags = {flag.name: flag for flag in known}
    uses = ((name, use) for name, given in segments[index].flags.items() for use in given.every_use)
    return by_name((flags[name], use) for name, use in uses if _is_own(name, use, index))


def _is_own(name: str, given: ForeignArg, index: int) -> bool:
    """Open MPI's -x is written once, before the first program, for all of them."""
    return name in ("n", "wdir") or given.source in ("-env", "-envlist") or (name == "x" and index > 0)
