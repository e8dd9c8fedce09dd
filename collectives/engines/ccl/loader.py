"""Find a vendor's shared library where users have it, and load it."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dlaunch.collectives.errors import CommunicationError


class SearchPaths(NamedTuple):
    title: str
    file: str  # the name that the loader knows it by
    variable: str  # names the file, or its folder
    wheel_folders: Sequence[str]  # relative to site-packages; may hold `*` and `..`
    remedy: str  # how to get it
    other_files: Sequence[str] = ()  # what else the file may be called
    last_folders: Sequence[str] = ()  # where its maker installs it, off the loader path


def open_library(search: SearchPaths) -> ctypes.CDLL:
    """The variable's library if it is set; else one already loaded, a wheel's, or the loader path's."""
    files = search.file, *search.other_files
    if chosen := os.environ.get(search.variable):
        paths = [os.path.join(chosen, file) for file in files] if os.path.isdir(chosen) else [chosen]
        try:
            return ctypes.CDLL(next(filter(os.path.exists, paths), paths[0]))
        except OSError as error:
            raise CommunicationError(
                f"cannot load {search.title} from {search.variable}={chosen}: {error}"
            ) from None
    with suppress(OSError):  # the framework's own, so that the process does not hold two versions
        return ctypes.CDLL(search.file, os.RTLD_NOLOAD)
    errors = []
    of_wheels = (str(path) for file in files for path in in_wheels(search.wheel_folders, file))
    for candidate in (*of_wheels, search.file, *(f"{last}/{search.file}" for last in search.last_folders)):
        try:
            return ctypes.CDLL(candidate)
        except OSError as error:
            errors.append(str(error))
    raise CommunicationError(
        f"a collective on device memory needs {search.title}, and neither this Python's packages nor the "
        f"loader path has a usable {search.file}; {search.remedy}, or set {search.variable} to its path. "
        f"The loader says: {'; '.join(errors)}"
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


_RTLD_DI_LINKMAP = 2


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def path_of(library: ctypes.CDLL) -> Path:
    """The file that the loader chose, even if it was asked for by name alone."""
    entry = ctypes.POINTER(_LinkMap)()
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(entry))
    path = Path(os.fsdecode(entry.contents.name))
    return path.parent.resolve() / path.name


def load_with_siblings(path: Path, needed_by: tuple[Path, ...] = ()) -> ctypes.CDLL:
    """Load a library that expects its own folder on LD_LIBRARY_PATH, which a running process cannot change.

    The loader names the first dependency that it lacks, and takes one that is already loaded by that name.
    """
    tried = {path, *needed_by}
    while True:
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            missing = path.parent / str(error).partition(": ")[0]
            if missing in tried or not os.path.isfile(missing):
                raise
        tried.add(missing)
        load_with_siblings(missing, (*needed_by, path))
