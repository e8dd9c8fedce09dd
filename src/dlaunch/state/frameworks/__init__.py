"""One module for each framework, imported only once the script has imported that framework."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Collection
from typing import Any, Protocol, cast

from dlaunch.state.values import Examples, Generator, Node, Stateful, Target, Wrapped

# By the library's name in a commit: the module that the script imports, and ours.
_MODULES = {
    "numpy": ("numpy", "numpy_values"),
    "torch": ("torch", "torch_values"),
    "paddle": ("paddle", "paddle_values"),
    "jax": ("jax", "jax_values"),
    "dlaunch": ("dlaunch.collectives.reshard.dist_array", "dist_arrays"),
}


class Framework(Protocol):
    def wrapper(self, kind: type) -> Callable[[Any], Wrapped] | None:
        """What wraps values of this type, if they are the framework's."""

    def blank(self, node: Node, examples: Examples) -> Target:
        """An array to restore a committed one into. Raises LookupError if the examples do not suffice."""

    def global_generators(self, committed: Collection[str] = ()) -> dict[str, Generator]:
        """Those that exist. One that the framework makes on first use is made now, if it was committed."""

    def new_generator(self, kind: str) -> Generator: ...


@functools.cache
def named(library: str) -> Framework:
    return cast(Framework, importlib.import_module(f"{__name__}.{_MODULES[library][1]}"))


def in_use() -> list[Framework]:
    return [named(library) for library, (module, _) in _MODULES.items() if module in sys.modules]


def new_generator(kind: str) -> Generator:
    return named("numpy" if kind == "random.Random" else kind.partition(".")[0]).new_generator(kind)


def wrap(value: object) -> Wrapped | None:
    if wrap := wrapper(type(value)):  # type: ignore[arg-type]
        return wrap(value)
    return Stateful(value) if Stateful.accepts(value) else None


@functools.lru_cache(maxsize=1024)
def wrapper(kind: type) -> Callable[[Any], Wrapped] | None:
    return next(filter(None, (framework.wrapper(kind) for framework in in_use())), None)
