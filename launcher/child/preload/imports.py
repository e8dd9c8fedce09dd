"""Imports modules while watching for what a fork would get wrong, and puts right in a rank what can be."""

from __future__ import annotations

import contextlib
import importlib
import os
import random
import sys
import threading
import weakref

from .. import files, origins
from ..system import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

# Importing these binds a process to its rank or to a device.
_BINDING_MODULES = ("mpi4py.MPI", "paddle")
# These read a rank on import only to keep it in `rank_zero_only.rank`, which each rank then sets anew.
_RANK_KEEPERS = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}
_ENVIRONMENT_PLUMBING = ("os", "collections.abc", "_collections_abc")


class Unsafe(Exception):
    """Forked ranks could differ from fresh ones."""

    def __init__(self, package: str, reason: str) -> None:
        super().__init__(reason)
        self.package = package


def package_of(name: str) -> str:
    return name.partition(":")[0].partition(".")[0]


class Imports:
    EVERY_VARIABLE = "*"  # among those read, when the environment was listed

    def __init__(self, rank_variables: list[str], judge: origins.Origins | None) -> None:
        """With a `judge`, no module of the user's own may be imported."""
        self._rank_variables, self._judge = set(rank_variables), judge
        self._refused = ""
        self._read: set[str] = set()
        self._unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()

    def load(self, names: list[str]) -> None:
        """Each is a module, or "a:b" for `from a import b`, which is where a lazy package does its work."""
        with self.noting_reads(self._read):
            for name in names:
                module, _, attribute = name.partition(":")
                try:
                    imported = importlib.import_module(module)
                    if attribute and not hasattr(imported, attribute):
                        importlib.import_module(f"{module}.{attribute}")
                    problem = self.problem()
                except BaseException as error:
                    problem = self._refused or f"importing failed: {type(error).__name__}: {error}"
                if problem:
                    raise Unsafe(package_of(name), problem)

    @contextlib.contextmanager
    def noting_reads(self, read: set[str]) -> Iterator[None]:
        """The variables that an import reads are added to `read`."""
        self._read = read
        sys.meta_path.insert(0, self)
        try:
            with self._watching_environment(), self._watching_generators():
                yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None = None, _: object = None) -> ModuleSpec | None:
        """As the first finder, it stops an import before any of the user's code runs."""
        if not self._judge or files.file_of(sys.modules.get(name.rpartition(".")[0])):
            return None  # a part of a package that has passed
        # Not `importlib.util.find_spec`, which only asks whether a module exists.
        importer = sys._getframe(1).f_back
        if not importer or importer.f_code.co_name != "_find_and_load_unlocked":
            return None
        spec = origins.find(name, path, without=self)
        if spec and self._judge.is_own(spec):
            self._refused = f"{spec.origin} is the script's own"
            raise SystemExit  # an ImportError would be taken for a missing option
        return spec

    def adapt_to_rank(self) -> None:
        if hasattr(thread := threading.main_thread(), "_set_native_id"):  # older Pythons keep the parent's
            thread._set_native_id()
        for entry in [entry for entry, finder in sys.path_importer_cache.items() if finder is None]:
            del sys.path_importer_cache[entry]  # an earlier attempt may have made the folder
        # A fresh process seeds these from the system; a fork would copy the parent's streams.
        for generator in self._unseeded:
            generator.seed()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
        for name, variable in _RANK_KEEPERS.items():
            if keeper := sys.modules.get(name):
                keeper.rank_zero_only.rank = int(os.environ.get(variable, 0))

    def problem(self) -> str:
        if self._refused:
            return self._refused
        if per_rank := sorted(self._read & self._rank_variables):
            return f"{per_rank[0]}, which differs between ranks or attempts, is read on import"
        for name in _BINDING_MODULES:
            if name in sys.modules:
                return f"{name} gets imported, which must wait until the rank is known"
        if threading.active_count() > 1:
            return "a thread is started on import, and would not survive a fork"
        if device := linux.open_device():
            return f"{device} is opened on import, and a device's context does not survive a fork"
        return ""

    @contextlib.contextmanager
    def _watching_environment(self) -> Iterator[None]:
        kind = type(os.environ)
        original, original_iter = kind.__getitem__, kind.__iter__

        def look_up(environ: os._Environ[str], name: str) -> str:
            reader = sys._getframe(1)
            # Copying the whole environment, to start a subprocess, is not reading a variable.
            if reader.f_code.co_name not in ("__iter__", "copy"):
                while reader.f_back and reader.f_globals.get("__name__") in _ENVIRONMENT_PLUMBING:
                    reader = reader.f_back
                if reader.f_globals.get("__name__") not in _RANK_KEEPERS:
                    self._read.add(os.fsdecode(name))
            return original(environ, name)

        def list_names(environ: os._Environ[str]) -> Iterator[str]:
            self._read.add(self.EVERY_VARIABLE)
            return original_iter(environ)

        kind.__getitem__, kind.__iter__ = look_up, list_names  # type: ignore[method-assign]
        try:
            yield
        finally:
            kind.__getitem__, kind.__iter__ = original, original_iter  # type: ignore[method-assign]

    @contextlib.contextmanager
    def _watching_generators(self) -> Iterator[None]:
        """Libraries keep private ones: `datasets` names its cache files with one."""
        original = random.Random.seed

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            (self._unseeded.add if a is None else self._unseeded.discard)(generator)
            original(generator, a, version)

        random.Random.seed = seed  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            random.Random.seed = original  # type: ignore[method-assign]
