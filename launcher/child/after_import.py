"""Runs a function as soon as the script has imported a module."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def after_import(name: str, action: Callable[[], None], before: Callable[[], None] = lambda: None) -> None:
    """At once, if the module is there already. Otherwise `before` runs just ahead of the module's code."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Hook(name, before, action))


def catch_up() -> None:
    """For modules that have been put in `sys.modules` without an import."""
    for finder in list(sys.meta_path):
        if isinstance(finder, _Hook):
            finder.catch_up()


class _Hook:
    """A finder and its loader, which imports the module again, this time through the other finders."""

    def __init__(self, name: str, before: Callable[[], None], after: Callable[[], None]) -> None:
        self._name, self._before, self._after = name, before, after
        self._is_spent = False

    def catch_up(self) -> None:
        if not self._is_spent and self._name in sys.modules:
            self._is_spent = True
            self._after()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._is_spent:
            return None
        # Not `importlib.util.find_spec`, whose caller wants the true spec.
        importer = sys._getframe(1).f_back
        if not importer or importer.f_code.co_name != "_find_and_load_unlocked":
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: object) -> None:
        """Python returns whatever a loader leaves in sys.modules."""
        del sys.modules[self._name]
        self._before()
        self._is_spent = True
        try:
            __import__(self._name)
        except BaseException:
            self._is_spent = False
            raise
        self._after()
