"""Where each of a rank's streams goes: to the console, with which prefix, and to which files."""

from __future__ import annotations

import os
import string
from dataclasses import dataclass

from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.output.console import STDERR, STDOUT
from dlaunch.launcher.rendezvous.messages import Assignment

_NAMES = {STDOUT: "stdout", STDERR: "stderr"}


@dataclass(frozen=True)
class Route:
    prefix: bytes = b""
    log: str = ""
    shown: bool = True
    excerpt_log: str = ""  # takes the lines that hold any of `excerpts`
    excerpts: tuple[bytes, ...] = ()


def route(config: JobConfig, place: Assignment, local_rank: int, stream: int) -> Route:
    habits, rank, size = config.habits, place.first_rank + local_rank, place.world_size
    log = log_path(config, place, rank, stream)
    if habits.launcher != "torchrun":
        prefix = f"[{rank:>{len(str(size - 1))}}] " if size > 1 and config.prefix else ""
        return Route(prefix.encode(), log)
    # In torchrun's notation the descriptors' numbers are the bits.
    teed, redirected = (
        choice.get(str(local_rank), choice.get("", 0)) & stream for choice in (habits.tee, habits.redirects)
    )
    wanted = not habits.shown_ranks or local_rank in habits.shown_ranks
    if not (teed and wanted):
        return Route(log=log, shown=wanted and not redirected)
    fields = {"role_name": habits.role, "rank": rank, "local_rank": local_rank}
    prefix = string.Template(habits.tee_prefix).safe_substitute(fields) if config.prefix else ""
    texts = habits.stdout_excerpts if stream == STDOUT else habits.stderr_excerpts
    attempt_folder = os.path.dirname(os.path.dirname(log))
    excerpt_log = os.path.join(attempt_folder, f"filtered_{_NAMES[stream]}.log") if log and texts else ""
    return Route(os.fsencode(prefix), log, True, excerpt_log, tuple(map(os.fsencode, texts)))


def log_path(config: JobConfig, place: Assignment, rank: int, stream: int = STDERR) -> str:
    """Of any rank of the job, in the layout of the launcher whose flags were given."""
    if not config.log_dir:
        return ""
    if not config.habits.launcher:
        run = f"{config.job_id}-{place.run}"
        return os.path.join(config.log_dir, run, f"attempt-{place.attempt}", f"rank-{rank}.log")
    node_rank, local_rank = place.locate(rank)
    if config.habits.launcher == "paddle":
        return os.path.join(config.log_dir, f"workerlog.{local_rank}")
    run, attempt = f"{config.job_id}_{place.run}_{node_rank}", f"attempt_{place.attempt}"
    return os.path.join(config.log_dir, run, attempt, str(local_rank), f"{_NAMES[stream]}.log")
