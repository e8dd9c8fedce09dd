"""Pickles a call for processes that have the caller's `sys.path`, but none of its memory."""

from __future__ import annotations

import functools
import linecache
import marshal
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from types import CodeType, FunctionType, ModuleType
from typing import Any, BinaryIO

import cloudpickle

# cloudpickle keeps one list, for the whole process, of the modules that travel by value.
_REGISTRY = threading.RLock()


class CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the code itself wherever a rank could not import the same."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.classes: list[type] = []  # results name these by their index, and so keep their identity
        self.packages: set[str] = set()
        self._sources: dict[str, list[str]] = {}
        self._seen: set[str] = set()
        self._registered: list[ModuleType] = []

    def dump_call(self, fn: Callable[..., object], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Writes two pickles: the call; then its classes, and the source text that is in no file."""
        with _REGISTRY:
            try:
                self._visit_module_of(fn)
                self.dump((fn, args, kwargs))
                self.dump((list(self.classes), self._sources))
            finally:
                for module in self._registered:
                    cloudpickle.unregister_pickle_by_value(module)

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, ModuleType):
            self._visit(obj.__name__)
        elif isinstance(obj, type | FunctionType):
            self._visit(obj.__module__)
        elif isinstance(obj, CodeType):
            if not os.path.isfile(obj.co_filename):  # a notebook's cell
                self._sources[obj.co_filename] = linecache.getlines(obj.co_filename)
            return marshal.loads, (marshal.dumps(obj),)  # cloudpickle drops the file's name from tracebacks
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented:
            self.classes.append(obj)
        return reduced

    def _visit_module_of(self, fn: Callable[..., object]) -> None:
        while isinstance(fn, functools.partial):
            fn = fn.func
        if (own := sys.modules.get(getattr(fn, "__module__", ""))) is None:
            return
        # Imported again, a test module would lose what pytest added to its assertions.
        if "@pytest_ar" in vars(own):
            self._send_by_value(own)
        elif own.__name__ != "__main__":
            used = [value for value in list(vars(own).values()) if type(value) is ModuleType]
            self.packages.update(module.__name__.partition(".")[0] for module in used)

    def _visit(self, name: object) -> None:
        if isinstance(name, str) and name not in self._seen:
            self._seen.add(name)
            self.packages.add(name.partition(".")[0])
            module = sys.modules.get(name)
            if name != "__main__" and isinstance(module, ModuleType) and not _ranks_can_import(name, module):
                self._send_by_value(module)

    def _send_by_value(self, module: ModuleType) -> None:
        if module.__name__ in sys.modules.keys() - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._registered.append(module)


def _ranks_can_import(name: str, module: ModuleType) -> bool:
    top, *below = name.split(".")
    file = vars(module).get("__file__")
    if top in ("dlaunch", *sys.builtin_module_names) or (file and _is_installed(file)):
        return True
    # It may be this very import that calls launch(), and would do so again in each rank.
    if getattr(vars(module).get("__spec__"), "_initializing", False):
        return False
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    spec = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    if not file:  # packages make up modules of their own
        return spec is not None
    for part in below:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return bool(spec and spec.origin and os.path.realpath(spec.origin) == os.path.realpath(file))


def _is_installed(file: str) -> bool:
    in_standard_library = file.startswith(sysconfig.get_path("stdlib") + os.sep)
    return in_standard_library or not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
