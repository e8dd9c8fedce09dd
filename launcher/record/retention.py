"""Keeps the folder of records small, and clears the secrets that killed jobs left in it."""

from __future__ import annotations

import contextlib
import os

from dlaunch.launcher.record import archive
from dlaunch.launcher.record.archive import OUTPUT, RECORD, SECRET

JOBS_KEPT = 100
RUNS_KEPT = 20  # under one id
# Beyond those, so that the rest of a long sweep does not push out the run that is looked for.
FAILURES_KEPT, FAILURES_KEPT_FOR = 100, 3 * 86400.0
# Far longer than a live agent's silence. One that was only suspended writes its secret again.
ABANDONED_AFTER = 3600.0
_TURN = ".swept-"
_TURN_SECONDS = 60


def sweep_in_turn(root: str, now: float) -> None:
    """Of all the agents that start in one minute, one sweeps."""
    turn = f"{_TURN}{int(now // _TURN_SECONDS)}"
    try:
        os.close(os.open(os.path.join(root, turn), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    except OSError:
        return
    for name in archive.names(root):
        if name.startswith(_TURN) and name != turn:
            archive.remove(os.path.join(root, name))
    sweep(root, now)


def sweep(root: str, now: float) -> None:
    """A job counts once, however many nodes it has. Only folders that may need work are read."""
    ended = []
    for job_id in archive.job_ids(root):
        folder = os.path.join(root, job_id)
        with contextlib.suppress(OSError):  # another host may be sweeping too
            changed = os.stat(folder).st_mtime
            if not _tidy(folder, now):
                ended.append((changed, folder))
    room = FAILURES_KEPT
    for changed, folder in sorted(ended, reverse=True)[JOBS_KEPT:]:
        may_stay = room and now - changed < FAILURES_KEPT_FOR
        if may_stay and any(_has_failed_lately(run, now) for run in archive.read_runs(folder)):
            room -= 1
        else:
            _remove_folder(folder)


def clear_secrets(run: archive.Run, now: float) -> None:
    for node in run.nodes:
        alive = node.entry.process.is_alive()
        if alive is False or (alive is None and now - node.written > ABANDONED_AFTER):
            archive.remove(node.stem + SECRET)
            archive.remove(node.stem + SECRET + ".draft")


def _tidy(folder: str, now: float) -> bool:
    """Returns whether the job may still be running."""
    names = archive.names(folder)
    if len(names) <= RUNS_KEPT and all(name.endswith((RECORD, OUTPUT)) for name in names):
        return False
    runs = archive.read_runs(folder)
    for run in runs:
        clear_secrets(run, now)
    ended = [run for run in runs if not any(os.path.exists(node.stem + SECRET) for node in run.nodes)]
    failed = [run for run in ended[:-RUNS_KEPT] if _has_failed_lately(run, now)][-FAILURES_KEPT:]
    for run in ended[:-RUNS_KEPT]:
        for node in () if run in failed else run.nodes:
            _remove_folder(node.stem + OUTPUT)  # first, since only the record leads to it
            archive.remove(node.stem + RECORD)
    return len(ended) < len(runs)


def _has_failed_lately(run: archive.Run, now: float) -> bool:
    return run.last.entry.exit_code != 0 and now - run.last.written < FAILURES_KEPT_FOR


def _remove_folder(path: str) -> None:
    import shutil

    shutil.rmtree(path, ignore_errors=True)
