"""Slurm's short form of a list of hosts, such as `n[01-04,7],gpu[1-2]x[1-2]`."""

from __future__ import annotations

import re

MAX_NAMES = 65536
_LONGEST_NAME = 255
_ENTRY = re.compile(r"((?:[^\[\],]|\[[^\[\]]*\])*)(,|\Z)")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_TOO_MANY = f"it stands for more than {MAX_NAMES} hosts"


def expand(text: str) -> list[str]:
    """The names in their written order, repeats included. A ValueError says what is wrong with the text."""
    names: list[str] = []
    position, comma = 0, ","
    while comma:
        match = _ENTRY.match(text, position)
        if match is None:
            raise ValueError("its brackets do not pair up")
        names += _expand_entry(match[1].strip(), MAX_NAMES - len(names))
        position, comma = match.end(), match[2]
    return names


def _expand_entry(entry: str, room: int) -> list[str]:
    if not entry:
        raise ValueError("it has an empty name")
    names = [""]
    for index, part in enumerate(re.split(r"[\[\]]", entry)):
        endings = _numbers(part) if index % 2 else [part]
        if len(names) * len(endings) > room:
            raise ValueError(_TOO_MANY)
        if len(names[-1]) + len(endings[-1]) > _LONGEST_NAME:
            raise ValueError(f"it has a name of more than {_LONGEST_NAME} characters")
        names = [name + ending for name in names for ending in endings]
    return names


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = _RANGE.fullmatch(part.strip())
        if match is None:
            raise ValueError(f"{part!r} in its brackets is not a number or a range such as 01-04")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ValueError(f"its range {part} runs backwards")
        if len(numbers) + last - first >= MAX_NAMES:
            raise ValueError(_TOO_MANY)
        numbers += (str(number).zfill(len(match[1])) for number in range(first, last + 1))
    return numbers
