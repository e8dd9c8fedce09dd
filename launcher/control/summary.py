"""A snapshot cut down to what a person reads, for the terminal and the page alike. Nothing is escaped yet."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from dlaunch.launcher import formatting
from dlaunch.launcher.control.snapshot import Snapshot
from dlaunch.launcher.failure.outcome import signal_name
from dlaunch.launcher.failure.views import RankView
from dlaunch.launcher.rank_names import RankNames
from dlaunch.launcher.steps.figures import SlowRank

NUMBERS = ("RANK", "PID", "STEP", "WAIT", "DATA", "CPU", "MEMORY", "GPU", "GPU MEM")
HOST_TIME = "The shares are of the host's time, which runs ahead of the devices."
_RANKS_WITH_OUTPUT = 8

# By heading, then by rank. A rank has no cell where nothing is known of it.
Columns = dict[str, dict[int, str]]


class Figure(NamedTuple):
    name: str
    value: str
    phrase: str  # both, for a sentence


def facts(job: Snapshot) -> list[str]:
    found = [job.program, f"attempt {job.attempt + 1}" if job.attempt > 0 else ""]
    found += [f"up {formatting.duration(job.elapsed)}" if job.elapsed is not None else "", job.store]
    return list(filter(None, found))


def step_figures(job: Snapshot) -> list[Figure]:
    progress = job.progress
    if not progress.source:
        return []
    figures = [Figure("Step", f"{progress.steps:,}", f"step {progress.steps:,}")]
    if progress.rate > 0:
        rate, each = _significant(progress.rate), step_time(1 / progress.rate)
        figures += [
            Figure("Steps a second", rate, f"{rate} steps/s"),
            Figure("Step time", each, f"{each} each"),
        ]
    elif job.is_live and (waits := [rank.since_step for rank in job.ranks if rank.is_step_due]):
        idle = formatting.duration(min(waits))
        figures.append(Figure("No step for", idle, f"none for {idle}"))
    if redone := progress.steps_redone:
        figures.append(Figure("Steps redone", f"{redone:,}", f"{redone:,} redone"))
    if progress.goodput is not None:
        figures.append(Figure("Goodput", f"{progress.goodput:.0%}", f"goodput {progress.goodput:.0%}"))
    return figures


def step_time(seconds: float) -> str:
    return f"{_significant(seconds * 1000)} ms" if 0 < seconds < 0.9995 else f"{_significant(seconds)} s"


def _significant(number: float) -> str:
    return f"{number:.3g}" if number < 999 else f"{number:,.0f}"


def slow_rank(slow: SlowRank) -> str:
    where = slow.where and f": {slow.where}"
    return f"{RankNames.of([slow]).describe(slow.rank)} on {slow.host}, {slow.excess:.0%} more work{where}"


def rank_columns(job: Snapshot) -> Columns:
    """Those that say something of this job."""
    ranks, state = job.ranks, "STATE" if job.is_live else "LAST STATE"
    silent = {rank: node.host for node in job.silent for rank in node.ranks}

    def column(cell: Callable[[RankView], str]) -> dict[int, str]:
        return {rank.rank: text for rank in ranks if (text := cell(rank))}

    paces = {rank.rank: rank.pace for rank in ranks if rank.pace}
    loads = any(pace.loading >= 0.005 for pace in paces.values())
    columns = {
        "RANK": {
            number: job.names.label(number) for number in sorted({*silent, *(rank.rank for rank in ranks)})
        },
        "HOST": silent | column(lambda rank: rank.host),
        "PROGRAM": column(lambda rank: rank.program),
        "PID": column(lambda rank: str(rank.pid or "")),
        state: dict.fromkeys(silent, "no answer") | column(state_of),
        "STEP": {rank: f"{pace.step:,}" for rank, pace in paces.items()},
        "WAIT": {rank: _share(pace.waiting) for rank, pace in paces.items() if pace.waiting is not None},
        "DATA": {rank: _share(pace.loading) for rank, pace in paces.items() if loads},
        "CPU": column(lambda rank: _share(rank.cpu_percent, 100)),
        "MEMORY": column(lambda rank: _size(rank.memory)),
        "GPU": column(lambda rank: _share(rank.gpu_percent, 100)),
        "GPU MEM": column(lambda rank: _size(rank.gpu_memory)),
        "PROGRESS": column(_progress) if any(rank.collectives for rank in ranks) else {},
    }
    return {name: cells for name, cells in columns.items() if cells}


def state_of(rank: RankView) -> str:
    if rank.ended_with_job:
        return "ended with the job"
    if rank.state == "exited" and rank.status is not None:
        return f"exited {rank.status}" if rank.status >= 0 else f"killed by {signal_name(-rank.status)}"
    return f"in {rank.collective}" if rank.state == "waiting" and rank.collective else rank.state


def ranks_with_output(job: Snapshot) -> list[int]:
    """The few whose last lines are shown."""
    failed = {rank.rank for rank in job.ranks if rank.failed_status > 0}
    return sorted(sorted(job.output, key=lambda rank: (rank not in failed, rank))[:_RANKS_WITH_OUTPUT])


def _progress(rank: RankView) -> str:
    if not rank.collectives:
        return "-"
    count = f"#{rank.collectives}"
    return count if rank.state == "exited" else f"{count}, {formatting.duration(rank.idle)} ago"


def _share(part: float | None, whole: float = 1) -> str:
    return "" if part is None else f"{part / whole:.0%}"


def _size(size: int | None) -> str:
    return "" if size is None else formatting.size(size)
