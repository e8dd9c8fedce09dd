"""What an import leaves behind in a process. A forked rank puts it away until it makes that import itself."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import warnings

from ..hooks import jax_cluster

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import ModuleType
    from typing import Any


class ImportEffects:
    def __init__(self, name: str) -> None:
        self._package = name.partition(".")[0]
        self._modules: dict[str, ModuleType] = {}
        self._submodules: list[_Submodules] = []
        self._variables: dict[str, tuple[str | None, str | None]] = {}  # before and after
        self._wrapped: dict[str, tuple[object, object]] = {}  # the package's functions, likewise
        self._filters: list[Any] = []
        self._loggers: list[Any] = []
        self.path: list[str] = []  # appended to sys.path

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        variables, path, filters = os.environ.copy(), list(sys.path), list(warnings.filters)
        loggers, namespace = _loggers(), dict(self._namespace())
        yield
        for name in variables.keys() | os.environ.keys():
            if variables.get(name) != os.environ.get(name):
                self._variables[name] = variables.get(name), os.environ.get(name)
        self.path = sys.path[len(path) :] if sys.path[: len(path)] == path else []
        self._filters = [entry for entry in warnings.filters if entry not in filters]
        self._loggers = [logger for name, logger in _loggers().items() if name not in loggers]
        # torch._dynamo wraps torch.manual_seed in a function that imports torch._dynamo.
        for name, old in namespace.items():
            new = self._namespace().get(name)
            if type(new) is type(_loggers) and new is not old and vars(new).get("__wrapped__") is old:
                self._wrapped[name] = old, new

    def note_modules(self, modules: dict[str, ModuleType], earlier: set[str]) -> None:
        self._modules = modules
        children: dict[str, dict[str, ModuleType]] = {}
        for name, module in modules.items():
            parent, _, child = name.rpartition(".")
            if parent in earlier and getattr(sys.modules.get(parent), "__dict__", {}).get(child) is module:
                children.setdefault(parent, {})[child] = module
        self._submodules = [_Submodules(parent, each) for parent, each in children.items()]

    def hide(self) -> None:
        """Later imports first."""
        for name, (old, _) in self._wrapped.items():
            self._namespace()[name] = old
        for name in self._modules:
            sys.modules.pop(name, None)
        for submodules in self._submodules:
            submodules.hide()
        for name, (before, _) in self._variables.items():
            _set_variable(name, before)
        del sys.path[len(sys.path) - len(self.path) :]
        _set_filters([entry for entry in warnings.filters if entry not in self._filters])

    def reveal(self, read: set[str]) -> None:
        """Earlier imports first. Of the variables that it `read` before it set them, the script's stay."""
        for name, module in self._modules.items():
            sys.modules.setdefault(name, module)
        for submodules in self._submodules:
            submodules.reveal()
        for name, (old, new) in self._wrapped.items():
            if self._namespace().get(name) is old:
                self._namespace()[name] = new
        for name, (before, after) in self._variables.items():
            if name not in read or os.environ.get(name) == before:
                _set_variable(name, after)
        sys.path += self.path
        _set_filters([*self._filters, *(entry for entry in warnings.filters if entry not in self._filters)])
        for logger in self._loggers:  # logging.config disables the loggers that exist, which these should not
            logger.disabled = False
        if jax_cluster.TRIGGER in self._modules:
            jax_cluster.announce_on_import()

    def _namespace(self) -> dict[str, Any]:
        return getattr(sys.modules.get(self._package), "__dict__", {})


class _Submodules:
    """Those that an import bound to a package that was there before it.

    A hidden module's hooks may run, and use them without an import statement. So using one imports it.
    """

    def __init__(self, parent: str, children: dict[str, ModuleType]) -> None:
        self._parent, self._namespace, self._children = parent, vars(sys.modules[parent]), children
        self._fallback: Callable[[str], object] | None = None

    def hide(self) -> None:
        for child in self._children:
            self._namespace.pop(child, None)
        self._fallback = self._namespace.get("__getattr__")
        self._namespace["__getattr__"] = self._look_up

    def reveal(self) -> None:
        for child, module in self._children.items():
            self._namespace.setdefault(child, module)
        if self._namespace.get("__getattr__") == self._look_up:
            del self._namespace["__getattr__"]
            if self._fallback:
                self._namespace["__getattr__"] = self._fallback

    def _look_up(self, name: str) -> object:
        if name in self._children:
            return importlib.import_module(f"{self._parent}.{name}")
        if self._fallback:
            return self._fallback(name)
        raise AttributeError(f"module {self._parent!r} has no attribute {name!r}")


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _set_filters(filters: list[Any]) -> None:
    if filters != warnings.filters:
        warnings.filters[:] = filters  # type: ignore[index]
        warnings._filters_mutated()  # type: ignore[attr-defined]


def _loggers() -> dict[str, Any]:
    logging = sys.modules.get("logging")
    loggers = logging.root.manager.loggerDict if logging else {}
    return {name: logger for name, logger in loggers.items() if hasattr(logger, "disabled")}
