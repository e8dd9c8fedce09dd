"""Runs a function as soon as the script has imported a module."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def after_import(name: str, action: Callable[[], None], before: Callable[[], None] = lambda: None) -> None:
    """At once, if the module is there already. Otherwise `before` runs just ahead of the module's code."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, before, action))


class _Finder:
    """It hands on what the later finders find, with its own step around the loader's."""

    def __init__(self, name: str, before: Callable[[], None], after: Callable[[], None]) -> None:
        self._name, self._before, self._after = name, before, after

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                self._wrap(spec.loader)
                return spec
        return None

    def _wrap(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            if module.__name__ != self._name:  # a loader may serve several
                return execute(module)  # type: ignore[no-any-return]
            loader.exec_module = execute
            self._before()
            execute(module)
            return self._after()

        loader.exec_module = exec_module
