"""`--report`: how a job ended, for programs."""

from __future__ import annotations

import contextlib
import json
import os
import re
from typing import Any

from dlaunch.launcher.failure.outcome import Failure, Outcome

VERSION = 1
_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")
_OPENING = re.compile(rb'\s*\{.*"ok"\s*:', re.DOTALL)


def content(job_id: str | None, outcome: Outcome) -> dict[str, Any]:
    cause, progress = outcome.cause, outcome.progress
    return {
        "version": VERSION,
        "job_id": job_id,
        "ok": cause is None,
        "exit_code": outcome.exit_code,
        "attempts": outcome.attempts,
        "cause": cause and _cause(cause),
        "victims": outcome.victims,
        "cut_short": outcome.cut_short,
        "steps": progress and progress.steps,
        "step_source": progress and progress.source,
        "rate": progress and round(progress.rate, 6),
        "restarts": max(outcome.attempts - 1, 0),
        "rank_restarts": outcome.rank_restarts,
        "steps_redone": progress and progress.steps_redone,
        "goodput": progress and progress.goodput,
        "slow": [each.as_json() for each in progress.slow] if progress else [],
    }


def _cause(cause: Failure) -> dict[str, Any]:
    names = ("kind", "rank", "host", "message", "detail", "hint", "log", "program")
    fields = {name: getattr(cause, name) for name in names}
    if cause.role and cause.rank is not None:
        fields |= {"rank": cause.rank - cause.offset, "role": cause.role}
    return fields


def remove_earlier(path: str) -> None:
    """So that it is not taken for this run's, should this run write none. It needs no room on the disk."""
    if _is_stream(path) or not os.path.exists(path):
        return
    with contextlib.suppress(FileNotFoundError):  # nodes may share the file
        with open(path, "rb") as file:
            if not _OPENING.match(file.read(4096)):
                return
        if _is_replaceable(path):
            os.unlink(os.path.realpath(path))
        else:
            os.truncate(path, 0)


def write(path: str, job_id: str | None, outcome: Outcome) -> None:
    """Readers never see half a report, even when several nodes write the same file."""
    text = json.dumps(content(job_id, outcome), indent=2) + "\n"
    if _is_stream(path) or not _is_replaceable(path):
        with open(path, "a" if _is_stream(path) else "w") as file:
            file.write(text)
        return
    path = os.path.realpath(path)
    draft = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(draft, "x") as file:
            file.write(text)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def _is_stream(path: str) -> bool:
    return os.path.abspath(path).startswith(_STREAMS) or (os.path.exists(path) and not os.path.isfile(path))


def _is_replaceable(path: str) -> bool:
    """Not in a folder that is closed to us, nor if the file itself is mounted, as into a container."""
    path = os.path.realpath(path)
    if not os.access(os.path.dirname(path), os.W_OK):
        return False
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        return os.fsencode(path).replace(b" ", rb"\040") not in (line.split()[4] for line in mounts)
    return True
