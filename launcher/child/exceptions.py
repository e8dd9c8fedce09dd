"""The facts about an exception that only its own process can see. The agent judges them."""

from __future__ import annotations

import os
import sys

from .files import OUR_FOLDER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import TracebackType

    from .channel import Message

TEXT_LIMIT = 8000
_MESSAGE_LIMIT = 1000
_CHAIN_LIMIT = 5
_DEEPEST = 100
_C10D = "torch.distributed.distributed_c10d"


def describe(error: BaseException) -> Message:
    trace = script_trace(error)
    facts: Message = {"message": type(error).__name__, "traceback": ""}
    try:
        import traceback

        facts["traceback"] = "".join(traceback.format_exception(type(error), error, trace))[-TEXT_LIMIT:]
        facts["message"] = _summary(error)
        facts["chain"] = [_link(each) for each in _chain(error)]
        facts["does_not_compile"] = _does_not_compile(error)
        facts["python"] = sys.executable
        facts["groups_closed"] = _C10D in sys.modules and not sys.modules[_C10D].is_initialized()
        if trace:
            frame = trace.tb_frame
            facts["handler"] = (frame.f_code.co_filename, trace.tb_lineno, frame.f_lineno)
    except Exception:  # the script's classes, or its own traceback.py, may do anything
        pass
    return facts


def script_trace(error: BaseException) -> TracebackType | None:
    trace = error.__traceback__
    while trace and _is_ours(trace):
        trace = trace.tb_next
    return trace


def prints_traceback(hook: object) -> bool:
    """Is this Python's own excepthook, or torch's wrapper of it, which adds a prefix?"""
    if getattr(hook, "__module__", "") == _C10D:
        return any(prints_traceback(cell.cell_contents) for cell in getattr(hook, "__closure__", None) or ())
    return hook is sys.__excepthook__


def _is_ours(step: TracebackType) -> bool:
    return step.tb_frame.f_code.co_filename.startswith(OUR_FOLDER)


def _summary(error: BaseException) -> str:
    kind, text = type(error), str(error).strip()
    name = kind.__qualname__
    if kind.__module__ not in ("builtins", "__main__"):
        name = f"{kind.__module__}.{name}"
    return (f"{name}: {text}" if text else name)[:_MESSAGE_LIMIT]


def _chain(error: BaseException) -> Iterator[BaseException]:
    """It, and those that it restates. One that merely was being handled further up has no part in it."""
    for _ in range(_CHAIN_LIMIT):
        yield error
        steps, handled = _steps(error), error.__context__
        caught = handled.__traceback__ if handled else None
        is_restated = bool(steps and caught and steps[-1].tb_frame is caught.tb_frame) and (
            isinstance(error, SystemExit) or _instruction(steps[-1]) == "RAISE_VARARGS"
        )
        if not (earlier := error.__cause__ or (handled if is_restated else None)):
            return
        error = earlier


def _link(error: BaseException) -> Message:
    steps = _steps(error)
    return {
        "types": [f"{base.__module__}.{base.__name__}" for base in type(error).__mro__],
        "message": _summary(error),
        "stack": [
            (step.tb_frame.f_code.co_filename, step.tb_lineno or 0, step.tb_frame.f_code.co_name)
            for step in steps[: -_DEEPEST - 1 : -1]
            if not _is_ours(step)
        ],
        "native": bool(steps) and _instruction(steps[-1]) != "RAISE_VARARGS",
        "peers": _peers(error, steps),
    }


def _steps(error: BaseException) -> list[TracebackType]:
    """The outermost first."""
    steps, trace = [], script_trace(error)
    while trace:
        steps.append(trace)
        trace = trace.tb_next
    return steps


def _instruction(step: TracebackType) -> str:
    from opcode import opname

    code = step.tb_frame.f_code.co_code
    return opname[code[step.tb_lasti]] if 0 <= step.tb_lasti < len(code) else ""


def _does_not_compile(error: BaseException) -> bool:
    """The script, or a module that it imports. Parsers of data raise SyntaxError too."""
    if not isinstance(error, SyntaxError):
        return False
    if not (steps := _steps(error)):
        return True
    last = steps[-1]
    is_importer = last.tb_frame.f_code.co_filename.startswith(("<frozen importlib", "<frozen zipimport"))
    return is_importer or _is_ours(last) or _instruction(last) == "IMPORT_NAME"  # it hides importlib's frames


def _peers(error: BaseException, steps: list[TracebackType]) -> list[int | str]:
    """The ranks that the failed call involved, or whatever else it waited for. Empty if unknown."""
    if type(error).__module__.startswith("dlaunch.") and hasattr(error, "missing"):
        return list(error.missing)
    for step in steps:
        is_backend = str(step.tb_frame.f_globals.get("__name__")).startswith("dlaunch.torch.")
        if is_backend and (peers := getattr(step.tb_frame.f_locals.get("self"), "peers", None)):
            return list(peers)  # a handle's
    call = next((step.tb_frame for step in steps if step.tb_frame.f_globals.get("__name__") == _C10D), None)
    if call is None:
        return []
    arguments, c10d = call.f_locals, sys.modules[_C10D]
    world = range(int(os.environ.get("WORLD_SIZE", 0)))
    if call.f_code.co_name in ("init_process_group", "new_group"):
        return [int(rank) for rank in arguments.get("ranks") or world]
    peer = arguments.get("src" if call.f_code.co_name == "recv" else "dst")
    if call.f_code.co_name in ("send", "recv") and isinstance(peer, int):
        return [peer]
    if (group := arguments.get("group")) is None:
        return list(world) if "group" in arguments else []
    return list(getattr(c10d._world, "pg_group_ranks", {}).get(group, ()))
