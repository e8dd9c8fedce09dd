"""The fork server's side of learning: it makes the imports that the agent has heard of from ranks."""

from __future__ import annotations

import gc
import sys

from .. import files
from . import import_context
from .import_context import ImportContext
from .learned_import import LearnedImport

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..channel import Message
    from .imports import Imports


class Learner:
    def __init__(self, imports: Imports, known_packages: list[str]) -> None:
        self._imports, self._context = imports, ImportContext(known_packages)
        self.learned: list[LearnedImport] = []

    def learn(self, request: Message) -> Message:
        """The reply has a `problem` if the module is left out. If it is `spoiled`, no rank may be forked."""
        name, context = request["name"], self._context.changes()
        learned = next((each for each in self.learned if name in each.modules), None)
        if learned:
            problem = _conflict(learned, request)
            return {"problem": problem, "spoiled": bool(problem)}
        if name in sys.modules:
            return {}
        for changed in import_context.differences(request["changes"], context):
            if import_context.affects_every_import(changed):
                return {"problem": _changed(changed)}
        learned = LearnedImport(name, context)
        gc.disable()  # as for the first imports
        problem = learned.load(self._imports, self._context) or _conflict(learned, request)
        gc.freeze()
        gc.enable()
        if needed := sorted(learned.modules.keys() & request["excluded"]):
            problem = problem or f"it needs {needed[0]}, which is left out"
        reply = {"problem": problem, "read": sorted(learned.read), "modules": list(learned.modules)}
        if problem:
            was_not_found = problem.startswith(
                f"importing failed: ModuleNotFoundError: No module named {name!r}"
            )
            return {**reply, "spoiled": bool(learned.modules) or not was_not_found}
        self.learned.append(learned)
        return {**reply, "stamps": files.stamp_modules(list(learned.modules))}


def _conflict(learned: LearnedImport, request: Message) -> str:
    if changed := learned.conflict(request["changes"]):
        return _changed(changed)
    # On a branch that no rank has taken so far, perhaps.
    if assigned := [variable for variable in request["assigned"] if learned.may_read(variable)]:
        return f"it reads {assigned[0]}, which the script may set"
    return ""


def _changed(name: str) -> str:
    return f"the script had changed {name.removeprefix(import_context.NATIVE)} by then"
