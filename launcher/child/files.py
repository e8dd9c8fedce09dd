"""Tells where a module's file comes from, and whether files have changed since they were loaded."""

from __future__ import annotations

import os
import stat
import sys

# What frames of the code in this folder begin with. The package's name depends on who has loaded it.
OUR_FOLDER, OUR_PACKAGE = os.path.dirname(__file__) + os.sep, f"{__package__}."
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_METADATA = (".dist-info", ".egg-info", ".egg-link", ".pth")


def file_of(module: object) -> str:
    """Without running any code of a lazy module."""
    try:
        path = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return ""
    if not isinstance(path, str) or not os.path.isabs(path):
        return ""
    return "" if is_generated(path) else path


def is_generated(path: str) -> bool:
    """Older versions of torch write these into a temporary folder, which the first rank to exit removes."""
    return "/_remote_module_" in path


def names_in(folder: str) -> set[str]:
    try:
        return {name.partition(".")[0] for name in os.listdir(folder)}
    except OSError:
        return set()


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def is_standard(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) and not is_installed(path)


def is_own(path: str) -> bool:
    """The user's: beside the script, editable, or on PYTHONPATH."""
    return os.path.isabs(path) and not is_installed(path) and not is_standard(path)


def digest(text: str) -> str:
    """Short, and no copy of a secret. Importing hashlib would slow every rank's start."""
    return f"{int.from_bytes(text.encode(errors='replace'), 'big') % 0xB7E151628AED2A79:x}"


def stamp(path: str) -> str:
    """It changes with a file, or with the packages that are installed in a folder."""
    try:
        status = os.stat(path)
        if not stat.S_ISDIR(status.st_mode):
            return f"{status.st_mtime_ns} {status.st_size}"
        names = set(os.listdir(path)) - {"__pycache__"}
    except OSError:
        return ""
    if not is_installed(path + os.sep):  # a job writes its results into such a folder
        names = {name for name in names if name.endswith(_METADATA)}
    return digest("/".join(sorted(names)))


def stamp_installation() -> dict[str, str]:
    """The interpreter, and the folders where it finds packages."""
    folders = [folder for folder in sys.path if os.path.isabs(folder) and not is_standard(folder + os.sep)]
    return {path: stamp(path) for path in (sys.executable, *folders)}


def stamp_modules(names: list[str]) -> dict[str, str]:
    """Their files, and the places where a new file would be found in their stead."""
    folders = [folder for folder in sys.path if is_own(folder + os.sep)]
    paths = []
    for name in names:
        if (path := file_of(sys.modules.get(name))) and not is_standard(path):
            paths.append(path)
            if "." not in name:
                paths += [f"{folder}/{name}{end}" for folder in folders for end in (".py", "/__init__.py")]
    return {path: stamp(path) for path in paths}


def first_changed(stamps: dict[str, str]) -> str:
    return next((path for path, known in stamps.items() if stamp(path) != known), "")
