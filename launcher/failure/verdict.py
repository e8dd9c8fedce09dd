"""How a job ended: as a short block for people, and as the report for programs."""

from __future__ import annotations

import contextlib
import json
import os
import textwrap
from typing import Any

from dlaunch.launcher import formatting
from dlaunch.launcher.failure.outcome import Failure, Outcome

REPORT_VERSION = 1
_DETAIL_LINES = 18
_LINE_WIDTH = 240
_CUT_SHORT = "cut short by SIGKILL: {}, still at work when the grace ended (--grace gives more time)"


def headline(cause: Failure) -> str:
    message = cause.message.partition("\n")[0][: 2 * _LINE_WIDTH]
    if cause.rank is None or cause.kind == "stall":
        return message
    return f"rank {cause.rank} on {cause.host} {'raised ' if cause.kind == 'exception' else ''}{message}"


def of_job(job_id: str, outcome: Outcome) -> str:
    """Empty after a success."""
    return describe(outcome, f"job {job_id}")


def of_attempt(outcome: Outcome) -> str:
    return describe(outcome, f"attempt {outcome.attempts}")


def describe(outcome: Outcome, opening: str) -> str:
    """`opening` names what ended."""
    if (cause := outcome.cause) is None:
        return ""
    cut_short = outcome.cut_short and _CUT_SHORT.format(outcome.cut_short)
    if cause.kind == "stopped":
        return "\n  ".join(filter(None, [f"{opening} was {cause.message}", cause.hint, cut_short]))
    lines = [
        textwrap.shorten(line, _LINE_WIDTH) if len(line) > _LINE_WIDTH else line
        for line in cause.detail.splitlines()
    ]
    if len(lines) > _DETAIL_LINES and cause.kind != "stall":
        kept = _DETAIL_LINES - 2
        lines = [lines[0], f"  ... {len(lines) - kept - 1} more lines", *lines[-kept:]]
    aftermath = [f"{outcome.victims} failed after it"] if outcome.victims else []
    if outcome.stopped and (cause.rank is not None or cause.kind == "node-lost"):
        aftermath.append(f"{formatting.count(outcome.stopped, 'other rank')} stopped")
    if outcome.cancelled_restarts:
        left = formatting.count(outcome.cancelled_restarts, "restart")
        aftermath.append(f"{left} cancelled, since another attempt would fail the same way")
    block = [f"{opening} failed: {headline(cause)}", *(f"  {line}" for line in lines)]
    logs = (
        f"{cause.log} on {cause.host}"
        if cause.log
        else outcome.record and f"`{outcome.record}` (or use --log-dir)"
    )
    block += filter(None, [cause.hint, "; ".join(aftermath), cut_short, logs and f"logs: {logs}"])
    return "\n  ".join(block)


def describe_stall(stall: Failure, timeout: float | None) -> str:
    then = "The job runs on; --stall-timeout would end it."
    if timeout:
        then = f"The attempt ends if this lasts {formatting.duration(timeout)}."
    return "\n  ".join(
        [f"stall: {stall.message}", *(f"  {line}" for line in stall.detail.splitlines()), then]
    )


def report(job_id: str | None, outcome: Outcome) -> dict[str, Any]:
    cause = outcome.cause
    fields = ("kind", "rank", "host", "message", "detail", "hint", "log")
    return {
        "version": REPORT_VERSION,
        "job_id": job_id,
        "ok": cause is None,
        "exit_code": outcome.exit_code,
        "attempts": outcome.attempts,
        "cause": cause and {name: getattr(cause, name) for name in fields},
        "victims": outcome.victims,
        "cut_short": outcome.cut_short,
    }


def write_report(path: str, job_id: str | None, outcome: Outcome) -> None:
    """Readers never see half a report, even when several nodes write the same file."""
    text = json.dumps(report(job_id, outcome), indent=2) + "\n"
    path = os.path.realpath(path) if os.path.isfile(path) or not os.path.exists(path) else path
    if os.path.exists(path) and not os.path.isfile(path):  # such as /dev/stdout
        with open(path, "w") as file:
            file.write(text)
        return
    draft = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(draft, "x") as file:
            file.write(text)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
