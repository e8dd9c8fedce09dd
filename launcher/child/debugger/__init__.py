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

_ENDINGS = {"_exit", "abort", "Abort", "kill", "killpg"}
_PRINT = print  # scripts replace it, to silence all ranks but the first


def install_on_import() -> None:
    if words := os.environ.get(VARIABLE, "").split():
        after_import("pdb", lambda: _install(int(words[0]), int(words[1])))


def post_mortem(error: BaseException | None) -> None:
    """For --post-mortem. The agent gives a prompt only to the cause."""
    if _wants_post_mortem(error):
        _prompts().post_mortem(error)


def post_mortem_before(hook: object, error: BaseException) -> bool:
    """If that excepthook would leave no process for the prompt, as one that aborts MPI does."""
    if not (_wants_post_mortem(error) and _may_end_process(hook)):
        return False
    sys.__excepthook__(type(error), error, error.__traceback__)
    post_mortem(error)
    return True


def _wants_post_mortem(error: BaseException | None) -> bool:
    if not (os.environ.get(VARIABLE, "").endswith(" 1") and isinstance(error, Exception)):
        return False
    return type(error).__name__ != "BdbQuit" and error.__traceback__ is not None


def _may_end_process(hook: Any) -> bool:
    """By the names that it uses. A wrong guess only shows the traceback twice."""
    if getattr(hook, "__module__", "") == "torch.distributed.distributed_c10d":  # it wraps the script's
        return any(_may_end_process(cell.cell_contents) for cell in getattr(hook, "__closure__", None) or ())
    return not _ENDINGS.isdisjoint(getattr(getattr(hook, "__code__", None), "co_names", ()))


def _install(inode: int, number: int) -> None:
    """Every prompt of pdb and of its subclasses begins with this method."""
    kind: Any = getattr(sys.modules["pdb"], "Pdb", None)
    if original := getattr(kind, "interaction", None):

        def interaction(self: Any, frame: Any, *args: Any, **kwargs: Any) -> None:
            prompts = _prompts()
            rank = prompts.Rank(inode, number, _PRINT)
            try:
                prompts.interact(self, frame, lambda: original(self, frame, *args, **kwargs), rank)
            except KeyboardInterrupt:  # the job was stopped; the prompt's frames would fill a screen
                raise KeyboardInterrupt from None

        kind.interaction = interaction


def _prompts() -> Any:
    if (loaded := sys.modules.get(f"{__package__}.prompts")) and hasattr(loaded, "interact"):
        return loaded
    from .. import origins

    with origins.StandardFirst():
        from . import prompts
    origins.forget_shadowed()
    return prompts
