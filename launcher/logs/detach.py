"""The job's side of `--detach`: it tells the waiting command that it has started, and lets go of it.

Until then its stderr is a pipe to that command, directly or through srun.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys

from dlaunch.launcher import events
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.output.console import FLUSH_PATIENCE, STDERR, STDOUT, Console
from dlaunch.launcher.record import archive
from dlaunch.launcher.record.recorder import Recorder
from dlaunch.launcher.tasks import in_thread

STARTED = b"\x1edlaunch-started "  # and the job's id, on a line
ERRORS = "errors"  # in the output's folder: what dlaunch prints past its console, such as a traceback
_LEAST_ROOM = 64 << 10


def require_home() -> None:
    """A job that can neither be found nor leave its output is not started."""
    where = "~/.local/state"
    try:
        where = archive.location()
        probe = os.path.join(archive.make_folder(where, ""), f".probe-{os.urandom(6).hex()}")
        archive.write(probe, os.urandom(_LEAST_ROOM))
        archive.remove(probe)
    except OSError as error:
        raise RequestError(
            f"--detach cannot keep the job's output in {where} on {os.uname().nodename}: {error.strerror}; "
            "make room there, or set XDG_STATE_HOME to a folder that you can write to"
        ) from None


class StartAnnouncer:
    """A subscriber. The job has started once all ranks that this process speaks for are running."""

    def __init__(self, job_id: str, folder: str, console: Console, recorder: Recorder | None) -> None:
        self._job_id, self._folder, self._console, self._recorder = job_id, folder, console, recorder
        self._nodes = 1
        self._started: set[str] = set()
        self._task: asyncio.Task[None] | None = None

    def __call__(self, event: events.Event) -> None:
        has_started = False
        match event:
            case events.AttemptStarted(nnodes=nnodes, node_rank=None):
                self._nodes = nnodes
            case events.RanksStarted(node_id):
                self._started.add(node_id)
                has_started = len(self._started) >= self._nodes
            case events.Waiting(text, is_spare=True) if self._task is None:
                self._console.say(f"waiting: {text}")
                has_started = True
            case events.JobEnded(_, outcome):
                has_started = outcome.cause is None
        if has_started and self._task is None:
            self._task = asyncio.ensure_future(self._announce())

    async def close(self) -> None:
        if self._task:
            await self._task

    async def _announce(self) -> None:
        if self._recorder:  # the user's next command looks for the record
            await in_thread(self._recorder.flush)
        await self._console.flush(FLUSH_PATIENCE)
        await in_thread(self._let_go)

    def _let_go(self) -> None:
        with contextlib.suppress(OSError):  # the user has logged out
            os.write(STDERR, b"%s%s\n" % (STARTED, self._job_id.encode()))
        with open(os.devnull, "wb") as null:
            for stream in (STDOUT, STDERR):
                os.dup2(null.fileno(), stream)
        with contextlib.suppress(OSError):
            archive.make_private(self._folder)
            fd = os.open(os.path.join(self._folder, ERRORS), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            sys.stderr = os.fdopen(fd, "w", buffering=1, errors="backslashreplace")
