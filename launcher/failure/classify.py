"""Turns what a rank said, and how it ended, into a failure."""

from __future__ import annotations

import dataclasses
import linecache
import re
import signal
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dlaunch.launcher.failure import frames, peer_errors
from dlaunch.launcher.failure.outcome import Failure, signal_name
from dlaunch.launcher.failure.timeouts import FRAMES_SHOWN
from dlaunch.launcher.failure.views import Frame, RankView

_SHM_FULL = re.compile("bus error|no space left", re.IGNORECASE)
_DISCONNECTED = re.compile(
    r"connection ?(reset|refused|aborted|closed|error)|broken ?pipe|socket closed|disconnected"
    r"|EOFError|IncompleteRead",
    re.IGNORECASE,
)
_MPI_CRASHES = (128 + signal.SIGSEGV, 128 + signal.SIGABRT)
_NO_MODULE = "The interpreter is {}. Install the module there, or name another with --python."
_NOT_OOM = "The kernel counted no out-of-memory kill in the job's control group: something else sent it."
_MAYBE_OOM = "It may have run out of memory: the kernel's count cannot be read here, so look in its log."
_CRASH_FRAMES = 6
_LINES_BEFORE_CRASH = 4
_LAST_WORDS = 4


def from_report(report: Mapping[str, Any], tail: Sequence[str]) -> Failure:
    """The rank's own word, given before it exits."""
    message, chain = str(report["message"]), report.get("chain", [])
    peer_error = peer_errors.in_exception(chain)
    if report["event"] == "exit":
        failure = _exit(int(report["code"]), tail, message)
        failure = _judged(failure, peer_error or peer_errors.in_output([*tail[-_LAST_WORDS:], message], tail))
    else:
        retry = not report.get("does_not_compile")
        failure = Failure("exception", message, 1, detail=report["traceback"], retry=retry)
        failure = _judged(failure, peer_error)
    if any("builtins.ModuleNotFoundError" in link["types"] for link in chain):
        return dataclasses.replace(failure, hint=_NO_MODULE.format(report["python"]))
    return failure


def from_abort(code: int, tail: Sequence[str]) -> Failure:
    failure = Failure("exit", f"called MPI_Abort with code {code}", code % 256 or 1, detail="\n".join(tail))
    return _judged(failure, peer_errors.in_output(tail, tail))


def from_status(status: int, tail: Sequence[str], stack: Sequence[Frame]) -> Failure:
    """`status` is an exit code, or minus a signal's number."""
    if status > 0:
        of_abort = _since_terminate(tail) if status == 128 + signal.SIGABRT else ()  # as a shell reports one
        return _judged(_exit(status, tail, ""), peer_errors.in_output(of_abort or tail[-_LAST_WORDS:], tail))
    lines = list(tail)
    if stack:
        lines = [
            "Python stack (most recent call last):",
            *(f"  {line}" for line in frames.render(stack, _CRASH_FRAMES)),
        ]
        lines += tail[-_LINES_BEFORE_CRASH:]
    failure = Failure(
        "signal", f"was killed by {signal_name(-status)}", 128 - status, detail="\n".join(lines)
    )
    if status != -signal.SIGABRT:
        return failure
    return _judged(failure, peer_errors.in_output(_since_terminate(tail) or tail, tail, stack))


def _since_terminate(tail: Sequence[str]) -> Sequence[str]:
    """An abort is how C++ ends on an uncaught error, which it prints first."""
    starts = [at for at, line in enumerate(tail) if line.startswith("terminate called")]
    return tail[starts[-1] :] if starts else ()


def with_evidence(
    failure: Failure, out_of_memory: str | None, full_shared_memory: str, too_small_for_mpi: str = ""
) -> Failure:
    """`out_of_memory` is empty unless the kernel has just killed a process for that, and None if unknown."""
    was_killed = failure.exit_code == 128 + signal.SIGKILL
    about_shm = failure.exit_code == 128 + signal.SIGBUS or _SHM_FULL.search(failure.message)
    if out_of_memory and was_killed:
        message = f"ran out of memory and was killed by the kernel ({out_of_memory})"
        return dataclasses.replace(failure, kind="oom", message=message, hint="Use less, or raise the limit.")
    if out_of_memory:
        hint = f"The kernel has just killed a process for memory ({out_of_memory})."
    elif full_shared_memory and about_shm:
        hint = full_shared_memory
    elif too_small_for_mpi and (about_shm or failure.exit_code in _MPI_CRASHES):
        hint = too_small_for_mpi
    elif was_killed and failure.kind == "signal":
        hint = _MAYBE_OOM if out_of_memory is None else _NOT_OOM
    else:
        return failure
    return dataclasses.replace(failure, hint=hint)


def among_roles(failure: Failure) -> Failure:
    """Roles talk through sockets of their own, and one that fails may close those before it says why."""
    last_words = failure.detail.split("\n")[-_LAST_WORDS:] if failure.kind == "exit" else []
    if failure.blame == "cause" and any(map(_DISCONNECTED.search, [failure.message, *last_words])):
        return dataclasses.replace(failure, blame="disconnected")
    return failure


def left_early() -> Failure:
    """Of a rank that ended well. It counts only if others then miss it in a collective."""
    message = "exited with status 0 while other ranks still needed it in a collective"
    return Failure("exit", message, 1, blame="suspect")


def cut_short(ranks: Iterable[int]) -> Failure:
    """Of all of a node's ranks that were still at work when the grace ended."""
    return Failure("stopped", "killed when the grace ended", 0, blame="cut-short", ranks=tuple(ranks))


def giving_up(view: RankView, tail: Sequence[str]) -> Failure | None:
    """Of a rank that its own watchdog is ending. It shows no stack any more, but it was in the call."""
    error = None if view.stack else peer_errors.in_output(tail[-_LAST_WORDS:], tail)
    if error is None or error.blame != "timed-out":
        return None
    return dataclasses.replace(_judged(Failure("stall", "was observed", 1), error), blame="observed")


def observed(view: RankView, handling: Mapping[str, Any] | None) -> list[Failure]:
    """Of a running rank, while others fail for want of a peer. It may be handling an exception."""
    place = frames.place(view.stack)
    stack = [frame for frame in view.stack[:-FRAMES_SHOWN] if frame is place] + view.stack[-FRAMES_SHOWN:]
    record = Failure(
        "stall", "was observed", 1, blame="observed", view=dataclasses.replace(view, stack=stack)
    )
    if not (handling and "handler" in handling) or _is_caught(*handling["handler"]):
        return [record]
    failure = from_report({**handling, "event": "exception"}, ())
    if failure.view:  # it is another victim, and was there before it began to clean up
        return [failure]
    # Peers lose a living rank only when it closes its connections.
    return [record, dataclasses.replace(failure, blame="suspect")] if handling["groups_closed"] else [record]


def _is_caught(file: str, raised_at: int, now_at: int) -> bool:
    """Is the rank in an `except` block for this exception that neither raises nor exits?"""
    import ast

    def spans(first: Any, last: Any, line: int) -> bool:
        return bool(first.lineno <= line <= last.end_lineno)

    def leaves(node: ast.AST) -> bool:
        return isinstance(node, ast.Raise) or (
            isinstance(node, ast.Call) and ast.unparse(node.func).endswith("exit")
        )

    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # it is for another Python, or has been edited since
        return False
    return any(
        spans(handler, handler, now_at) and not any(map(leaves, ast.walk(handler)))
        for node in ast.walk(tree)
        if isinstance(node, ast.Try) and spans(node.body[0], node.body[-1], raised_at)
        for handler in node.handlers
    )


def _exit(code: int, tail: Sequence[str], said: str) -> Failure:
    message = f"exited with status {code}" + (f": {said}" if said else "")
    return Failure("exit", message, code, detail="\n".join(tail))


def _judged(failure: Failure, error: peer_errors.PeerError | None) -> Failure:
    if error is None:
        return failure
    place = frames.place(error.stack)
    view = RankView(-1, "", None, "waiting", collective=error.call, stack=[place] if place else [])
    if error.blame != "timed-out":
        return dataclasses.replace(failure, blame=error.blame, view=view)
    hint = f"If so long a wait is expected, raise the timeout: {error.limit}."
    return dataclasses.replace(failure, blame=error.blame, view=view, hint=hint, ranks=error.peers)
