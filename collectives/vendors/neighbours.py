"""Where a loaded library lies, and loading the others that were installed beside it."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

_RTLD_DI_LINKMAP = 2


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def path_of(library: ctypes.CDLL) -> Path:
    """The file that the loader chose, even if it was asked for by name alone."""
    entry = ctypes.POINTER(_LinkMap)()
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(entry))
    path = Path(os.fsdecode(entry.contents.name))
    return path.parent.resolve() / path.name


def load_with_neighbours(path: Path, needed_by: tuple[Path, ...] = ()) -> ctypes.CDLL:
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
        load_with_neighbours(missing, (*needed_by, path))
