"""Where each of a rank's streams goes: to the console, with which prefix, and to which files."""

from __future__ import annotations

import os
from string import Template

from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.output.console import STDERR, STDOUT
from dlaunch.launcher.rank_names import RankNames
from dlaunch.launcher.rendezvous.messages import Assignment


@dataclass(frozen=True)
class Route:
    prefix: bytes = b""
    log: str = ""
    shown: bool = True
    excerpt_log: str = ""  # takes the lines that hold any of `excerpts`
    excerpts: tuple[bytes, ...] = ()
    label: str = ""  # the rank, as `logs --rank` names it


def route(config: JobConfig, assignment: Assignment, local_rank: int, stream: int, role: str = "") -> Route:
    output, rank, size = config.output, assignment.first_rank + local_rank, assignment.world_size
    log = log_path(config, assignment, rank, stream, role)
    label = RankNames(((0, role),)).label(rank)
    # The descriptors' numbers are the bits.
    prefixed, hidden = (
        streams.get(str(local_rank), streams.get("", 0)) & stream
        for streams in (output.prefixed, output.hidden)
    )
    wanted = output.shown_ranks is None or local_rank in output.shown_ranks
    if not (prefixed and wanted):
        return Route(log=log, shown=wanted and not hidden, label=label)
    if output.prefix is None and role:
        prefix = f"[{label}] "
    elif output.prefix is None:
        prefix = f"[{rank:>{len(str(size - 1))}}] " if size > 1 else ""
    else:
        prefix = Template(output.prefix).safe_substitute(
            role_name=role or config.role, rank=rank, local_rank=local_rank
        )
    texts = output.stdout_excerpts if stream == STDOUT else output.stderr_excerpts
    excerpt_log = _path(output.excerpt_path, config, assignment, rank, stream, role) if texts else ""
    return Route(os.fsencode(prefix), log, True, excerpt_log, tuple(map(os.fsencode, texts)), label)


def log_path(
    config: JobConfig, assignment: Assignment, rank: int, stream: int = STDERR, role: str = ""
) -> str:
    """Of any rank of the world. Empty if no logs are kept."""
    return _path(config.output.log_path, config, assignment, rank, stream, role)


def _path(template: str, config: JobConfig, assignment: Assignment, rank: int, stream: int, role: str) -> str:
    if not config.log_dir:
        return ""
    node_rank, local_rank = assignment.locate(rank)
    path = Template(template).substitute(
        job_id=config.job_id,
        run=assignment.run,
        attempt=assignment.attempt,
        node_rank=node_rank,
        rank=rank,
        local_rank=local_rank,
        stream="stdout" if stream == STDOUT else "stderr",
    )
    folder, name = os.path.split(path)
    is_named = role in ("", config.role_name)  # a role's template has its name, but not its spawns'
    return os.path.join(config.log_dir, folder, name if is_named else f"{role}-{name}")
