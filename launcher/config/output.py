"""Which of the ranks' output is shown, behind which prefix, and in which files it is kept."""

from __future__ import annotations

from dataclasses import field

from dlaunch.launcher.frozen import dataclass

# A choice of streams for each local rank, or under "" for the rest: 1 is stdout, 2 is stderr and 3 is both.
Streams = dict[str, int]


@dataclass(frozen=True)
class OutputConfig:
    """The paths are templates of job_id, run, attempt, node_rank, rank, local_rank and stream."""

    shown_ranks: tuple[int, ...] | None = None  # local ranks; None: all
    prefixed: Streams = field(default_factory=lambda: {"": 3})
    hidden: Streams = field(default_factory=dict)  # unless prefixed; any other stream is shown as it is
    prefix: str | None = None  # a template of role_name, rank and local_rank; None: "[rank] " among several
    log_path: str = "${job_id}-${run}/attempt-${attempt}/rank-${rank}.log"  # within --log-dir
    excerpt_path: str = ""  # takes the prefixed lines that hold any of these texts:
    stdout_excerpts: tuple[str, ...] = ()
    stderr_excerpts: tuple[str, ...] = ()


SILENT = OutputConfig(shown_ranks=())
