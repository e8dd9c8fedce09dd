"""How a job ended, as a short block for people."""

from __future__ import annotations

import textwrap

from dlaunch.launcher import formatting
from dlaunch.launcher.failure import frames, peer_errors
from dlaunch.launcher.failure.outcome import Failure, Outcome

_DETAIL_LINES = 18
_LINE_WIDTH = 240
_CUT_SHORT = "cut short by SIGKILL: {}, still at work when the grace ended (--grace gives more time)"


def headline(cause: Failure) -> str:
    message = cause.message.partition("\n")[0][: 2 * _LINE_WIDTH]
    if cause.rank is not None and cause.kind != "stall":
        message = f"{cause.who} on {cause.host} {'raised ' * (cause.kind == 'exception')}{message}"
    return formatting.printable(message)


def of_job(job_id: str, outcome: Outcome, *, after_output: bool = False) -> str:
    """Empty after a success."""
    return describe(outcome, f"job {job_id}", after_output=after_output)


def of_attempt(outcome: Outcome, *, after_output: bool = False) -> str:
    return describe(outcome, f"attempt {outcome.attempts}", after_output=after_output)


def describe(outcome: Outcome, opening: str, *, after_output: bool = False) -> str:
    """`opening` names what ended. After the ranks' output, a traceback in it is not repeated."""
    if (cause := outcome.cause) is None:
        return ""
    hint = cause.hint.split("\n")
    cut_short = outcome.cut_short and _CUT_SHORT.format(outcome.cut_short)
    if cause.kind == "stopped":
        return _block(f"{opening} was {cause.message}", *hint, cut_short)
    aftermath = [f"{outcome.victims} failed after it"] if outcome.victims else []
    if outcome.stopped and (cause.rank is not None or cause.kind == "node-lost"):
        aftermath.append(f"{formatting.count(outcome.stopped, 'other rank')} stopped")
    if outcome.cancelled_restarts:
        left = formatting.count(outcome.cancelled_restarts, "restart")
        aftermath.append(f"{left} cancelled, since no restart can mend this")
    return _block(
        f"{opening} failed: {headline(cause)}",
        *(_place(cause) if after_output and cause.shown else _detail(cause)),
        cause.program and f"its program: {cause.program}",
        *hint,
        "; ".join(aftermath),
        cut_short,
        _logs(cause, outcome, opening),
    )


def of_restart(cause: Failure, count: str) -> str:
    """Of a rank that starts again by itself, after its output."""
    detail = _place(cause) if cause.shown else _detail(cause)
    return _block(headline(cause), *detail, *cause.hint.split("\n"), f"restarting only that rank ({count})")


def of_traceback(cause: Failure) -> str:
    """For a console that the rank's own output does not reach."""
    return _block(f"from {cause.who} on {cause.host}:", *_detail(cause))


def describe_stall(stall: Failure, timeout: float | None) -> str:
    then = "The job runs on; --stall-timeout would end it."
    if timeout:
        then = f"The attempt ends if this lasts {formatting.duration(timeout)}."
    return _block(f"stall: {stall.message}", *(f"  {line}" for line in _lines(stall)), then)


def _block(*lines: str) -> str:
    return "\n  ".join(formatting.printable(line) for line in lines if line)


def _lines(failure: Failure) -> list[str]:
    return failure.detail.removesuffix("\n").split("\n") if failure.detail else []


def _detail(cause: Failure) -> list[str]:
    lines = [
        textwrap.shorten(line, _LINE_WIDTH) if len(line) > _LINE_WIDTH else line for line in _lines(cause)
    ]
    if len(lines) > _DETAIL_LINES and cause.kind != "stall":
        kept = _DETAIL_LINES - 2
        lines = [lines[0], f"  ... {len(lines) - kept - 1} more lines", *lines[-kept:]]
    return [f"  {line}" for line in lines]


def _place(cause: Failure) -> list[str]:
    """The script's own line in the traceback, and the error, where the headline lacks it."""
    lines = _lines(cause)
    place = frames.place(peer_errors.printed_stack(lines))
    found = [f"at {place.file}:{place.line} in {place.function}"] if place else []
    if place and place.text:
        found[0] += f": {place.text}"
    return found + lines[-1:] if cause.kind == "exit" else found


def _logs(cause: Failure, outcome: Outcome, opening: str) -> str:
    if not cause.log:
        return outcome.record and f"logs: `{outcome.record}` (or use --log-dir)"
    is_numbered = outcome.attempts > 1 or opening.startswith("attempt")
    folder = f" (folders count from 0: this is attempt {outcome.attempts})" if is_numbered else ""
    return f"logs: {cause.log} on {cause.host}{folder}"
