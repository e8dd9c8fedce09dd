"""What a process has changed that could make an import find or do something else.

A rank and the fork server describe themselves alike, so an import can be moved from one to the other
when it depends on nothing in which the two differ.
"""

from __future__ import annotations

import contextlib
import os
import sys
from importlib.machinery import PathFinder

from .. import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterable

    # The digest of each changed thing, by its name: one of the prefixes below and a name, or plain words.
    Changes = dict[str, str]

VARIABLE = "the variable "
STAND_IN = "the module "  # put into sys.modules by hand
NATIVE = "native code: "  # matters only to native code that is loaded later

# Where scripts replace functions, which a later `from torch import ...` would pick up.
_PATCHED = ("builtins", "numpy", "torch", "torch.nn", "torch.nn.functional", "torch.distributed")
_OURS = __name__.partition(".")[0]


class ImportContext:
    def __init__(self, known_packages: Collection[str]) -> None:
        """From now on. `known_packages` may load their native code in any order."""
        self._known = known_packages
        self._start = _settings()
        self._seen = set(sys.modules)
        self._lasting: Changes = {}
        self.own_files: list[str] = []  # of the user's modules that have been loaded

    def changes(self) -> Changes:
        self._look_at_new_modules()
        now, start = _settings(), self._start
        changed = [name for name in now.keys() | start.keys() if now.get(name) != start.get(name)]
        return {name: files.digest(repr(now.get(name))) for name in changed} | self._lasting

    def pass_over(self, modules: Iterable[str]) -> None:
        """They came from the fork server, which has looked at them."""
        self._seen.update(modules)

    def _look_at_new_modules(self) -> None:
        # In a forked rank, each object that is looked at costs the copy of its page.
        names = set(sys.modules)
        for name in names - self._seen:
            package = name.partition(".")[0]
            if package in (_OURS, "dlaunch") or package in sys.stdlib_module_names:
                continue
            path = files.file_of(module := sys.modules.get(name))
            if not path and name == package and not hasattr(module, "__path__"):
                self._lasting[STAND_IN + name] = ""
            if path.endswith(".so") and package not in self._known:
                self._lasting[f"{NATIVE}the libraries of {package}"] = ""
            if files.is_own(path):
                self.own_files.append(path)
        self._seen = names


def differences(theirs: Changes, ours: Changes) -> list[str]:
    return sorted(name for name, value in theirs.items() if ours.get(name) != value)


def affects_every_import(name: str) -> bool:
    return not name.startswith((VARIABLE, STAND_IN, NATIVE))


def _settings() -> dict[str, object]:
    settings: dict[str, object] = {VARIABLE + name: value for name, value in os.environ.copy().items()}
    # One that comes after Python's own sees only the imports that would fail.
    finders = sys.meta_path[: sys.meta_path.index(PathFinder)] if PathFinder in sys.meta_path else []
    settings |= {
        "sys.path": list(sys.path),
        "sys.meta_path": [_kind(finder) for finder in finders if not _kind(finder).startswith(_OURS)],
        "sys.path_hooks": len(sys.path_hooks),
        "sys.stdout": _kind(sys.stdout) if sys.stdout is not sys.__stdout__ else None,
        "sys.stderr": _kind(sys.stderr) if sys.stderr is not sys.__stderr__ else None,
        NATIVE + "the dlopen flags": sys.getdlopenflags(),
        NATIVE + "the CPU affinity": sorted(os.sched_getaffinity(0)),  # type: ignore[attr-defined, unused-ignore]
    }
    with contextlib.suppress(OSError):
        settings["the working directory"] = os.getcwd()
    # Another thread may be half way through the import of one of these.
    with contextlib.suppress(AttributeError):
        if (logging := sys.modules.get("logging")) and logging.getLoggerClass() is not logging.Logger:
            settings["the logger class"] = logging.getLoggerClass().__name__
    with contextlib.suppress(AttributeError):
        if (torch := sys.modules.get("torch")) and torch.get_default_dtype() != torch.float32:
            settings["torch's default dtype"] = str(torch.get_default_dtype())
        if torch and torch._C._len_torch_function_stack():
            settings["torch's default device or mode"] = True
    for module in _PATCHED:
        for name, value in getattr(sys.modules.get(module), "__dict__", {}).copy().items():
            if type(value) is type(_kind) and files.is_own(value.__code__.co_filename):
                settings[f"{module}.{name}"] = value.__code__.co_name
    return settings


def _kind(thing: object) -> str:
    kind = thing if isinstance(thing, type) else type(thing)
    return f"{kind.__module__}.{kind.__qualname__}"
