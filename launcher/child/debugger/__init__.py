"""Leads pdb's prompt to the agent. Until the script imports pdb, this costs one import hook."""

from __future__ import annotations

import os
import sys

from ..after_import import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The inode of the agent's socket, the rank's number in the job, and 1 with --post-mortem.
VARIABLE = "DLAUNCH_ATTEMPT_DEBUGGER"

_PRINT = print  # scripts replace it, to silence all ranks but the first


def install_on_import() -> None:
    if words := os.environ.get(VARIABLE, "").split():
        after_import("pdb", lambda: _install(int(words[0]), int(words[1])))


def post_mortem(error: BaseException | None) -> None:
    """For --post-mortem. The agent gives a prompt only to the cause."""
    if not (os.environ.get(VARIABLE, "").endswith(" 1") and isinstance(error, Exception)):
        return
    if type(error).__name__ != "BdbQuit" and error.__traceback__:
        _prompts().post_mortem(error)


def _install(inode: int, number: int) -> None:
    """Every prompt of pdb and of its subclasses begins with this method."""
    kind: Any = getattr(sys.modules["pdb"], "Pdb", None)
    if original := getattr(kind, "interaction", None):

        def interaction(self: Any, frame: Any, *args: Any, **kwargs: Any) -> None:
            prompts = _prompts()
            rank = prompts.Rank(inode, number, _PRINT)
            prompts.interact(self, frame, lambda: original(self, frame, *args, **kwargs), rank)

        kind.interaction = interaction


def _prompts() -> Any:
    if (loaded := sys.modules.get(f"{__package__}.prompts")) and hasattr(loaded, "interact"):
        return loaded
    from .. import origins

    with origins.StandardFirst():
        from . import prompts
    origins.forget_shadowed()
    return prompts
