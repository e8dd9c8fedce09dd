"""A rank's side of learning: it reports its imports, and is handed the learned ones when it asks for them.

Until then they are hidden, so the rank can check that it has changed nothing that they depend on.
"""

from __future__ import annotations

import _thread
import contextlib
import json
import sys
from importlib.machinery import ModuleSpec

from .. import after_import, files
from .import_context import NATIVE, VARIABLE, ImportContext

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from types import FrameType, ModuleType
    from typing import Any

    from ..channel import Message
    from .import_context import Changes
    from .learned_import import LearnedImport

_MOST_REPORTS = 300


class ImportWatch:
    """A finder, in front of Python's own."""

    def __init__(
        self, rules: str, learned: Sequence[LearnedImport], report: Callable[[Message], None]
    ) -> None:
        self._rules, self._report = json.loads(rules), report
        self._hidden = list(learned)
        self._holders = {name: each for each in learned for name in each.modules}
        for each in reversed(learned):
            each.effects.hide()
        self._context = ImportContext(self._rules["known"])
        self._ignored = {VARIABLE + name for name in self._rules["rank_variables"]}
        self._stamps: dict[str, str] | None = files.stamp_installation()
        self._reported: set[str] = set()
        self._lock = _thread.RLock()  # type: ignore[attr-defined, unused-ignore]
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        holder = self._holders.get(name)
        if not (holder or self._is_learnable(name)) or name in sys.modules:
            return None
        # Not `importlib.util.find_spec`, which only asks whether a module exists.
        importer = sys._getframe(1).f_back
        if not importer or importer.f_code.co_name != "_find_and_load_unlocked":
            return None
        if holder and self._may_hand_over(name, holder):
            return ModuleSpec(name, _Loader(holder.modules[name], lambda: self._reveal(name, holder)))  # type: ignore[arg-type]
        with contextlib.suppress(Exception):  # a script may have mocked anything that is looked at
            if self._is_learnable(name) and not self._is_nested(importer):
                self._report_import(name)
        return None

    def _is_learnable(self, name: str) -> bool:
        rules = self._rules
        return name.partition(".")[0] in rules["learnable"] and not name.startswith(tuple(rules["except"]))

    def _is_nested(self, frame: FrameType | None) -> bool:
        while frame:
            if frame.f_code.co_name == "<module>" and self._is_learnable(frame.f_globals.get("__name__", "")):
                return True
            frame = frame.f_back
        return False

    def _changes(self) -> Changes:
        return {name: value for name, value in self._context.changes().items() if name not in self._ignored}

    def _report_import(self, name: str) -> None:
        """Before the import, since the rank may not live to tell later."""
        if name in self._reported or len(self._reported) >= _MOST_REPORTS:
            return
        self._reported.add(name)
        changes, own = self._changes(), self._context.own_files
        stamps, self._stamps = self._stamps or {}, None
        stamps |= {path: files.stamp(path) for path in own}
        self._report({"event": "import", "name": name, "changes": changes, "stamps": stamps, "sources": own})
        own.clear()

    def _needed_for(self, name: str, holder: LearnedImport) -> list[LearnedImport]:
        """Each learned import may have used the earlier ones. A mere dependency, like tqdm, needs none."""
        if name.partition(".")[0] not in self._rules["learnable"] or holder not in self._hidden:
            return []
        return self._hidden[: self._hidden.index(holder) + 1]

    def _may_hand_over(self, name: str, holder: LearnedImport) -> bool:
        changes, needed = self._changes(), self._needed_for(name, holder)
        for each in needed or [holder]:
            if changed := each.conflict(changes, seen_reads_only=not needed):
                afresh = all(hidden.is_repeatable for hidden in self._hidden)
                changed = changed.removeprefix(NATIVE)
                self._report({"event": "mislearned", "name": each.name, "changed": changed, "afresh": afresh})
                if afresh:
                    self._hidden, self._holders = [], {}
                return not afresh
        return True

    def _reveal(self, name: str, holder: LearnedImport) -> None:
        with self._lock:
            package = name.partition(".")[0]
            shown: list[str] = []
            for each in self._needed_for(name, holder):
                each.effects.reveal(each.read)
                self._hidden.remove(each)
                shown += each.modules
            for other, module in holder.modules.items() if not shown else ():
                if other.partition(".")[0] == package:
                    sys.modules.setdefault(other, module)
                    shown.append(other)
            for other in shown:
                self._holders.pop(other, None)
            self._context.pass_over(filter(self._is_learnable, shown))
        after_import.catch_up()


class _Loader:
    """Python returns whatever a loader leaves in sys.modules, so the module's own attributes are kept."""

    def __init__(self, module: ModuleType, reveal: Callable[[], None]) -> None:
        self._module, self._reveal = module, reveal

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: Any) -> None:
        sys.modules[placeholder.__name__] = self._module
        self._reveal()
