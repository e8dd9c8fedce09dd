"""Find a vendor's shared library where users have it."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dlaunch.collectives.errors import CommunicationError


class Whereabouts(NamedTuple):
    title: str
    file: str  # the name that the loader knows it by
    variable: str  # names the file, or its folder
    wheel_folders: Sequence[str]  # relative to site-packages; may hold `*` and `..`
    remedy: str  # how to get it


def open_library(where: Whereabouts) -> ctypes.CDLL:
    """The variable's library if it is set; else one already loaded, a wheel's, or the loader path's."""
    if chosen := os.environ.get(where.variable):
        try:
            return ctypes.CDLL(os.path.join(chosen, where.file) if os.path.isdir(chosen) else chosen)
        except OSError as error:
            raise CommunicationError(
                f"cannot load {where.title} from {where.variable}={chosen}: {error}"
            ) from None
    with suppress(OSError):  # the framework's own, so that the process does not hold two versions
        return ctypes.CDLL(where.file, os.RTLD_NOLOAD)
    complaints = []
    for candidate in (*map(str, in_wheels(where.wheel_folders, where.file)), where.file):
        try:
            return ctypes.CDLL(candidate)
        except OSError as error:
            complaints.append(str(error))
    raise CommunicationError(
        f"a collective on device memory needs {where.title}, and neither this Python's packages nor the "
        f"loader path has a usable {where.file}; {where.remedy}, or set {where.variable} to its path. "
        f"The loader says: {'; '.join(complaints)}"
    )


def in_wheels(folders: Sequence[str], file: str) -> Iterator[Path]:
    for root in filter(None, sys.path):
        for folder in folders:
            yield from sorted(Path(root).glob(f"{folder}/{file}"))


def declare(library: ctypes.CDLL, name: str, *arguments: Any, returns: Any = ctypes.c_int) -> Any:
    """One of the library's functions, with its C types."""
    try:
        function = library[name]
    except AttributeError:
        raise CommunicationError(
            f"{library._name} has no {name}; it is too old, or another library than its name says"
        ) from None
    function.argtypes, function.restype = arguments, returns
    return function
