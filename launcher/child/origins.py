"""Tells whose a module is by where it resolves to: the standard library's, a public package's, or the user's.

The fork server imports this before `site` runs, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import FrozenImporter, PathFinder

from . import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec

# Where a package is installed under another name than its own.
_DISTRIBUTIONS = {"yaml": "pyyaml", "PIL": "pillow", "absl": "absl_py", "hydra": "hydra_core"}

# What the interpreter had imported before our code ran. A script gets these, whatever is on its path.
_at_start: set[str] = set()


def standard_first() -> list[str]:
    """`sys.path`, in an order in which no json.py or logging/ of the user's can be taken for Python's."""
    return sorted(sys.path, key=lambda entry: not _is_standard_folder(entry))


class StandardFirst:
    """For our own imports. Without contextlib, which is one of them."""

    def __enter__(self) -> None:
        self._path, sys.path = sys.path, standard_first()

    def __exit__(self, *_: object) -> None:
        sys.path = self._path


def note_start() -> None:
    _at_start.update(sys.modules)


def shadowed() -> set[str]:
    """The standard library's names under which the script gets another module."""
    ahead: list[str] = []
    names: set[str] = set()
    for entry in sys.path:
        if _is_standard_folder(entry):
            break
        ahead.append(entry)
        names |= sys.stdlib_module_names if os.path.isfile(entry) else files.names_in(entry)
    names = (names & sys.stdlib_module_names) - _at_start - set(sys.builtin_module_names)
    specs = (PathFinder.find_spec(name, ahead) for name in names if not FrozenImporter.find_spec(name))
    return {spec.name for spec in specs if spec and spec.origin}  # a plain folder shadows nothing


def forget_shadowed() -> None:
    """The script's own json.py or select.py must win over what we have imported for ourselves."""
    names = shadowed()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in names and not files.is_own(files.file_of(module)):
            del sys.modules[name]


def find(name: str, path: Sequence[str] | None = None, *, without: object = None) -> ModuleSpec | None:
    """As an import would. `without` is a finder to leave out."""
    for finder in sys.meta_path:
        find_spec = getattr(finder, "find_spec", None) if finder is not without else None
        if find_spec and (spec := find_spec(name, path, None)):
            return spec  # type: ignore[no-any-return]
    return None


class Origins:
    def __init__(self, script_folder: str, our_file: str) -> None:
        """`our_file` is the agent's `dlaunch/__init__.py`, which is no user's, even if it is editable."""
        self._script_folder, self._our_file = script_folder, our_file
        self._listings: dict[str, list[str]] = {}

    def is_own(self, spec: ModuleSpec) -> bool:
        """Beside the script, editable, or in a folder of the path into which nothing was installed."""
        path = spec.origin or ""
        if not spec.has_location or files.is_generated(path):
            return False
        if spec.name == "dlaunch":
            return os.path.realpath(path) != os.path.realpath(self._our_file) and not files.is_installed(path)
        folder = _folder_of(spec)
        return folder == self._script_folder or (files.is_own(path) and not self._distributions_in(folder))

    def impostor(self, name: str, *, is_watched: bool) -> str:
        """What the ranks get under a public package's name, unless it is that package.

        A project installs its own `datasets` into site-packages too, so one that we do not see being
        imported must have its distribution beside it.
        """
        if (spec := getattr(sys.modules.get(name), "__spec__", None) or find(name)) is None:
            return "not installed"
        if not spec.has_location:
            return next(iter(spec.submodule_search_locations or ()), "made up by an import hook")
        distribution = _DISTRIBUTIONS.get(name, name)
        is_public = not self.is_own(spec) and (
            is_watched or distribution in self._distributions_in(_folder_of(spec))
        )
        return "" if is_public else str(spec.origin)

    def _distributions_in(self, folder: str) -> list[str]:
        """Their names. A project's own `name.egg-info` has no version, and does not count."""
        if folder not in self._listings:
            entries = os.listdir(folder) if os.access(folder, os.R_OK) and os.path.isdir(folder) else []
            parts = (entry.partition("-") for entry in entries if entry.endswith((".dist-info", ".egg-info")))
            self._listings[folder] = [name.lower() for name, _, rest in parts if rest != "info"]
        return self._listings[folder]


def _folder_of(spec: ModuleSpec) -> str:
    """The one that holds its top package."""
    depth = spec.name.count(".") + 1 + (spec.submodule_search_locations is not None)
    return (spec.origin or "").rsplit(os.sep, depth)[0]


def _is_standard_folder(entry: str) -> bool:
    return files.is_standard(entry + os.sep) or entry.endswith("lib-dynload")
