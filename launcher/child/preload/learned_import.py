"""One import that the fork server makes because ranks made it: what it loaded, and what it depends on."""

from __future__ import annotations

import importlib
import random
import signal
import sys

from .. import files
from . import import_context
from .captured_output import CapturedOutput
from .import_context import NATIVE, STAND_IN, VARIABLE
from .import_effects import ImportEffects

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

    from .import_context import Changes, ImportContext
    from .imports import Imports

# Reads from C go unseen. Native libraries are taken to read these, and those named after their package.
_NATIVE_PREFIXES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "DNNL_", "ONEDNN_", "NPY_", "ATEN_", "PYTORCH_"),
    *("XLA_", "TF_", "TPU_", "GLOG_", "LD_"),
)


class LearnedImport:
    def __init__(self, name: str, context: Changes) -> None:
        self.name = name
        self.context = context  # the fork server's, before the import
        self.modules: dict[str, ModuleType] = {}  # but for the standard library's
        self.read: set[str] = set()
        self.is_repeatable = True  # nothing native knows of it, so a rank could import it a second time
        self._sought: set[str] = set()
        self._native: list[str] = []  # the packages whose native code it was the first to load
        self._reads_all = False
        self.effects = ImportEffects(name)

    # In the fork server

    def load(self, imports: Imports, context: ImportContext) -> str:
        """Returns why forked ranks would be the worse for it, if they would."""
        before, generators, handlers = set(sys.modules), _generator_states(), _signal_handlers()
        with self.effects.noting(), CapturedOutput() as output, imports.noting_reads(self.read):
            sys.meta_path.insert(0, self)
            try:
                importlib.import_module(self.name)
            except BaseException as error:
                return imports.problem() or f"importing failed: {type(error).__name__}: {error}"
            finally:
                sys.meta_path.remove(self)
                self._note_modules(before)
            printed = output.has_any()
        self._reads_all |= imports.EVERY_VARIABLE in self.read
        if problem := imports.problem():
            return problem
        if own := [path for path in map(files.file_of, self.modules.values()) if files.is_own(path)]:
            return f"it imports {own[0]}, which is not part of an installed package"
        if printed:
            return "it prints on import"
        if not generators.items() <= _generator_states().items():
            return "it uses a global random generator on import"
        if handlers != _signal_handlers():
            return "it sets a signal handler on import"
        for name in import_context.differences(context.changes(), self.context):
            if import_context.affects_every_import(name) and not (name == "sys.path" and self.effects.path):
                return f"it changes {name} on import"
        return ""

    def find_spec(self, name: str, *_: object) -> None:
        """As a finder that finds nothing."""
        self._sought.add(name)

    def _note_modules(self, before: set[str]) -> None:
        modules = sys.modules.copy()
        self.modules = {
            name: module
            for name, module in modules.items()
            if name not in before and files.file_of(module) != "" and not _is_standard(name, module)
        }
        packages = {name.partition(".")[0] for name in self.modules}
        # Namespace packages and the submodules that native code makes have no file.
        self.modules |= {
            name: module
            for name, module in modules.items()
            if name not in before and name.partition(".")[0] in packages
        }
        native = {
            name.partition(".")[0]
            for name, module in modules.items()
            if files.file_of(module).endswith(".so")
        }
        self._native = sorted((native & packages) - before)
        self._reads_all = self.name.partition(".")[0] in self._native
        self.is_repeatable = not native & packages
        self.effects.note_modules(self.modules, before)

    # In both

    def conflict(self, changes: Changes, *, seen_reads_only: bool = False) -> str:
        """The first of a rank's changes that the import would have depended on."""
        for name in import_context.differences(changes, self.context):
            if name.startswith(VARIABLE):
                variable = name.removeprefix(VARIABLE)
                matters = variable in self.read or (
                    not seen_reads_only and (self._reads_all or self.may_read(variable))
                )
            elif name.startswith(STAND_IN):
                matters = name.removeprefix(STAND_IN) in self._sought
            else:
                matters = not seen_reads_only and (bool(self._native) or not name.startswith(NATIVE))
            if matters:
                return name
        return ""

    def may_read(self, variable: str) -> bool:
        prefixes = (*_NATIVE_PREFIXES, *(f"{package.upper()}_" for package in self._native))
        return variable in self.read or (bool(self._native) and variable.startswith(prefixes))


def _is_standard(name: str, module: object) -> bool:
    return name == "__mp_main__" or files.is_standard(files.file_of(module))


def _signal_handlers() -> list[object]:
    return [signal.getsignal(signum) for signum in sorted(signal.valid_signals())]


def _generator_states() -> dict[str, object]:
    states: dict[str, object] = {"random": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        _, key, *position = numpy_random.get_state()
        states["numpy"] = key.tobytes(), *position
    if torch := sys.modules.get("torch"):
        states["torch"] = tuple(torch.get_rng_state().tolist())
    return states
